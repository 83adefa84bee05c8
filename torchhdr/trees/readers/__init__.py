"""One reader for each library. Each is imported only when its models appear."""

import importlib
import os
from pathlib import Path
from typing import Any

from torchhdr.trees.forest import Cascade, Forest
from torchhdr.trees.readers.nodes import Reading, UnsupportedModelError
from torchhdr.trees.readers.probe import check_against_source

# XGBoost's and LightGBM's wrappers also descend from scikit-learn's classes, so it comes last.
_LIBRARIES = ("xgboost", "lightgbm", "sklearn")


def read_cascade(model: Any) -> Cascade:
    """Read any supported model, and check the result against the model's own predictions.

    All but a Deep Forest have one level.
    """
    if isinstance(model, Cascade):
        return model
    if isinstance(model, Forest):
        return Cascade((model,))
    if hasattr(model, "to_forest"):
        return read_cascade(model.to_forest())
    reading = _read(model)
    check_against_source(reading, type(model).__name__)
    return Cascade((reading.forest,))


def read_forest(model: Any) -> Forest:
    """Read a model of one level."""
    forest, *later = read_cascade(model).levels
    if later:
        raise UnsupportedModelError(
            f"This cascade has {1 + len(later)} levels, and only one forest fits here. "
            "TreeNetwork, init_mlp_ and the dense recipe take cascades."
        )
    return forest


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
        "Expected an XGBoost, LightGBM or scikit-learn tree model, one of torchhdr's forests, or "
        f"the path of a saved XGBoost model; got {type(model).__name__}."
    )
