"""Checking what users pass to ``fit``."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import check_random_state, column_or_1d

from torchhdr.core.schema import as_frame, is_frame


def target_columns(y: Any, n_rows: int, *, several: bool) -> list[pd.Series]:
    """Give each target as a named series; ``several`` allows more than one."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, str):
        raise ValueError(f"y must hold the targets, not their name: pass table[{y!r}].")
    if isinstance(y, torch.Tensor):
        y = (y.double() if y.is_floating_point() else y).numpy(force=True)
    if is_frame(y) or np.ndim(np.asarray(y)) == 2:
        frame = as_frame(y)
        if not several:
            column_or_1d(np.empty(frame.shape), warn=True)
        names = [str(name) if is_frame(y) else f"y{name}" for name in frame.columns]
        columns = [frame.iloc[:, i].rename(name) for i, name in enumerate(names)]
    else:
        cells = y if isinstance(y, pd.Series) else pd.Series(np.asarray(y)).infer_objects()
        columns = [cells.rename(str(getattr(y, "name", None) or "y"))]
    if len(columns[0]) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but y has {len(columns[0])}.")
    return columns


def draw_seed(random_state: int | np.random.RandomState | None) -> int:
    """Turn scikit-learn's ``random_state`` into a seed for torch."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def resolve_device(name: str | torch.device) -> torch.device:
    """Give the device to train on; "auto" is CUDA if there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but torch finds {torch.cuda.device_count()} GPUs.")
    return device
