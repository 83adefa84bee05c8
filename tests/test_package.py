"""The package as users get it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torchhdr
from tests.data import mixed_frame

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def imported_by(code):
    listing = run(sys.executable, "-c", f"import sys; {code}; print(*sys.modules)", cwd=ROOT)
    return {name.partition(".")[0] for name in listing.split()}


def test_importing_loads_only_what_is_used():
    assert not imported_by("import torchhdr.cli") & {"torch", "numpy"}
    layers = imported_by("from torchhdr import SinkhornLayer, SMPHead, TreeNetwork")
    assert not layers & {"lightning", "pandas", "sklearn", "xgboost"}


@pytest.mark.parametrize("package", [torchhdr, torchhdr.lightning])
def test_every_public_name_exists_and_is_documented(package):
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


@pytest.mark.slow
def test_wheel_fits_and_predicts_outside_the_checkout(tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torchhdr", source / "torchhdr", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert str(site) in run(sys.executable, "-c", "import torchhdr; print(torchhdr.__file__)")

    frame, y = mixed_frame(200)
    frame.assign(y=y).to_csv("table.csv", index=False)
    command = site / "bin" / "torchhdr"
    run(command, "fit", "table.csv", "--target=y", "--output=model", "--time-limit=1")
    lines = run(command, "predict", "model", "table.csv").splitlines()
    expected = torchhdr.load("model").predict(frame)
    assert [float(line) for line in lines[1:]] == pytest.approx(expected, abs=1e-4)
