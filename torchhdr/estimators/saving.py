"""Estimators as one safetensors file. Nothing is pickled, so loading runs no code."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

import torchhdr
from torchhdr.core.files import StrPath, write_atomically
from torchhdr.core.schema import Schema

FORMAT_VERSION = 1
_KEY = "torchhdr"


class SavedEstimator(BaseEstimator):
    """An estimator over a table, whose fitted state is tensors and plain values."""

    schema_: Schema

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in ``fit``."""
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns seen in ``fit``, if they had any."""
        if not self.schema_.named:
            raise AttributeError("The training table had no column names.")
        return np.array([column.name for column in self.schema_.columns], object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "schema_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Give the fitted tensors, and the rest in a form that JSON can hold."""
        raise NotImplementedError

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        """Undo :meth:`_export`."""
        raise NotImplementedError

    def _as_module(self) -> nn.Module:
        """Give what maps encoded rows to the estimator's answers, for export."""
        raise TypeError(
            f"{type(self).__name__} cannot be exported. Keep it with save and load; "
            "a forest can also be exported as TreeNetwork.from_model(forest)."
        )

    def _describe(self, state: dict[str, Any]) -> dict[str, Any]:
        """Join how the table is encoded to the model's own state."""
        return {"schema": self.schema_.to_dict(), "state": state}

    def _restore_encoding(self, description: Mapping[str, Any]) -> None:
        self.schema_ = Schema.from_dict(description["schema"])

    def save(self, path: StrPath) -> None:
        """Write the fitted estimator, for :func:`torchhdr.load`."""
        check_is_fitted(self)
        tensors, state = self._export()
        description = {
            "format_version": FORMAT_VERSION,
            # A subclass is saved as the torchhdr estimator that it extends.
            "class": (public := _public_class(type(self))).__name__,
            "parameters": {
                name: getattr(self, name) for name in inspect.signature(public).parameters
            },
            **self._describe(state),
        }
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {_KEY: json.dumps(description, default=_plain)}
        write_atomically(path, safetensors.torch.save(tensors, metadata))


def _public_class(cls: type) -> Any:
    return next(c for c in cls.__mro__ if c.__module__.startswith(f"{__package__}."))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, np.random.RandomState):
        return None
    if hasattr(value, "predict"):  # a fitted forest, of which the tensors hold all that is needed
        return "fitted"
    return list(value) if isinstance(value, set | frozenset | range) else str(value)


def load(path: StrPath) -> Any:
    """Read an estimator that ``save`` wrote, onto the CPU."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()[_KEY])
            # Copies, so that the estimator does not depend on the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = description["format_version"]
        if version <= FORMAT_VERSION:
            with torch.device("cpu"):
                return _rebuild(description, tensors)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        hint = " Open a checkpoint with load_from_checkpoint." * (Path(path).suffix == ".ckpt")
        raise ValueError(f"{path} is damaged, or is not a torchhdr model.{hint}") from error
    raise ValueError(
        f"{path} has format version {version}, and this torchhdr reads up to {FORMAT_VERSION}. "
        "Upgrade torchhdr."
    )


def _rebuild(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> SavedEstimator:
    name = description["class"]
    cls = getattr(torchhdr, name, None)
    if not (isinstance(cls, type) and issubclass(cls, SavedEstimator)):
        raise TypeError(f"{name!r} is not an estimator of torchhdr.")
    estimator = cls(**description["parameters"])
    estimator._restore_encoding(description)
    estimator._restore(tensors, description["state"])
    return estimator
