"""The column to predict."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from torchhdr.core.schema import Column, level_name, plain_value, read_numbers
from torchhdr.core.tasks import Task, check_classes

_LARGEST_CLASS_NUMBER = 20


def split_target(frame: pd.DataFrame, name: str) -> tuple[pd.DataFrame, pd.Series]:
    """Give the features and the target of the rows that have a target."""
    if name not in frame.columns:
        raise ValueError(f"The table has no column {name!r}. It has {list(frame.columns)}.")
    labelled = frame[frame[name].notna()]
    if labelled.empty:
        raise ValueError(f"No row has a value in column {name!r}.")
    return labelled.drop(columns=name), labelled[name]


def looks_like_classes(cells: pd.Series) -> bool:
    """Take text, two values, or whole numbers from 0 or 1 up to 20 at most, for classes.

    Raise if such numbers thin out as counts do, since classes in order of size do so too.
    """
    values = cells.drop_duplicates()
    if values.dtype == "category" or values.dtype.kind == "b" or len(values) == 2:
        return True
    numbers = read_numbers(values)[0].dropna()
    if numbers.empty and len(values) > max(_LARGEST_CLASS_NUMBER, len(cells) / 2):
        raise ValueError(f"The target {cells.name!r} hardly repeats, so it holds no classes.")
    if len(numbers) <= _LARGEST_CLASS_NUMBER and len(numbers) < len(values):
        return True
    if not (numbers.isin(range(_LARGEST_CLASS_NUMBER + 1)).all() and numbers.min() <= 1):
        return False
    # Square roots of frequencies have the same sampling noise, whatever their size.
    roots = np.sqrt(np.bincount(read_numbers(cells)[0].dropna().astype(int)))
    tail = roots[roots.argmax() :]
    if len(numbers) > 4 and tail[-1] < tail[0] / 2 and (tail[1:] < 1.25 * tail[:-1] + 2).all():
        raise ValueError(
            f"The target {cells.name!r} holds whole numbers up to {len(roots) - 1}, which may be "
            "counts or classes. Give the task (--task regression or --task classification)."
        )
    return True


@dataclass(frozen=True)
class Target:
    """A target's name, and its classes in the order of their labels, if it has any."""

    name: str
    classes: tuple[Any, ...] = ()

    @classmethod
    def of_classes(cls, name: str, cells: pd.Series) -> Self:
        """Collect the classes, sorted."""
        if cells.dtype.kind in "Mm":
            raise ValueError(f"The target {name!r} holds dates or durations. Make it a number.")
        plain = [plain_value(value) for value in cells.dropna().unique()]
        check_classes(name, plain, len(plain))
        return cls(name, tuple(sorted(plain, key=lambda value: (isinstance(value, str), value))))

    @property
    def task(self) -> Task:
        """What there is to learn."""
        if not self.classes:
            return "regression"
        return "binary" if len(self.classes) == 2 else "multiclass"

    def check_same_classes(self, classes: Iterable[Any]) -> None:
        """Raise unless these are the target's classes, in any order."""
        given, known = (sorted(set(map(level_name, names))) for names in (classes, self.classes))
        if given != known:
            raise ValueError(f"classes is {given}, but was {known} before.")

    def encode(self, cells: pd.Series) -> np.ndarray:
        """Give values or labels, in float64."""
        levels = tuple(map(level_name, self.classes))
        y = Column(self.name, "category" if levels else "number", levels).encode(cells)
        bad = ~(np.abs(y) <= np.finfo(np.float32).max)
        if bad.any():
            expected = f"one of {list(self.classes)}" if levels else "a finite number"
            raise ValueError(
                f"The target {self.name!r} holds {cells[bad].tolist()[0]!r}, which is not "
                f"{expected}. Leave out rows whose target is NaN or infinity."
            )
        return y

    def to_dict(self) -> dict[str, Any]:
        """Give plain values, for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        """Undo :meth:`to_dict`."""
        return cls(state["name"], tuple(state["classes"]))
