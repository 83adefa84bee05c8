"""Writing files so that a failure loses nothing."""

import os
import tempfile
from pathlib import Path

StrPath = str | os.PathLike[str]


def check_destination(path: StrPath, *inputs: StrPath) -> None:
    """Raise unless ``path`` can become a file, and is none of the ``inputs``."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"{path} is an input, and would be overwritten. Choose another output.")


def write_atomically(path: StrPath, content: bytes) -> None:
    """Replace the file whole, or leave it as it was."""
    check_destination(path)
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device is not replaced
        Path(path).write_bytes(content)
        return
    path = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
