"""One reader for each library. Each is imported only when its models appear."""

import importlib
import os
from pathlib import Path
from typing import Any

from torchhdr.trees.forest import Forest
from torchhdr.trees.readers.nodes import Reading
from torchhdr.trees.readers.probe import check_against_source

# XGBoost's and LightGBM's wrappers also descend from scikit-learn's classes, so it comes last.
_LIBRARIES = ("xgboost", "lightgbm", "sklearn")


def read_forest(model: Any) -> Forest:
    """Read any supported model, and check the result against the model's own predictions."""
    if isinstance(model, Forest):
        return model
    if hasattr(model, "to_forest"):
        return read_forest(model.to_forest())
    reading = _read(model)
    check_against_source(reading, type(model).__name__)
    return reading.forest


def _read(model: Any) -> Reading:
    if isinstance(model, str | os.PathLike):
        from torchhdr.trees.readers.xgboost import read_file

        return read_file(Path(model))
    packages = {ancestor.__module__.partition(".")[0] for ancestor in type(model).__mro__}
    for library in _LIBRARIES:
        if library in packages:
            reading: Reading = importlib.import_module(f"{__name__}.{library}").read(model)
            return reading
    raise TypeError(
        "Expected an XGBoost, LightGBM or scikit-learn tree model, or the path of a saved "
        f"XGBoost model; got {type(model).__name__}."
    )
