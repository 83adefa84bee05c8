"""What a source model remembers of the frame it was fitted on."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchhdr.core.schema import Column, Schema, as_frame, column_names, level_name

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class SourceColumns:
    """Column names and category levels, as far as the source recorded them.

    Attributes:
        n_features: The number of columns.
        names: Their names, if any. An underscore may stand for a space.
        levels: By column name, the levels in the order of their codes.
        unplaced_levels: The same, for a source that only knows that they belong to the
            frame's first, second and later category columns.
        cut_levels: By column name, for a source that may have lost the end of the list: the
            start of all the level names run together, and how many there were. Its ``levels``
            are trusted only for a frame that has no others.
        coded: The columns whose codes the source takes from each frame, having kept no levels.
        schema: For torchhdr's own models, the whole encoding, from :meth:`Schema.to_dict`.
    """

    n_features: int
    names: list[str] | None = None
    levels: dict[str, list[str]] = field(default_factory=dict)
    unplaced_levels: list[list[str]] = field(default_factory=list)
    cut_levels: dict[str, tuple[str, int]] = field(default_factory=dict)
    coded: list[str] = field(default_factory=list)
    schema: dict[str, Any] | None = None

    @cached_property
    def _own_schema(self) -> Schema | None:
        return None if self.schema is None else Schema.from_dict(self.schema)

    @property
    def recodes_arrays(self) -> bool:
        """Whether the source encodes an array as it does a frame, instead of taking it as it is."""
        schema = self._own_schema
        return schema is not None and any(column.kind != "number" for column in schema.columns)

    def schema_for(self, table: Any) -> Schema:
        """Work out how to encode this frame as the source would."""
        if self._own_schema is not None:
            return self._own_schema
        frame = as_frame(table)
        names = self.names or [str(position) for position in range(self.n_features)]
        present = column_names(frame) or []
        spelled = {name.replace(" ", "_"): name for name in present} | {n: n for n in present}
        found = [spelled.get(name, name) for name in names]
        named = self.names is not None
        cells = dict(
            zip(names, Schema(tuple(map(Column, found)), named).select(frame), strict=True)
        )

        levels = self.levels | {name: self._recover(name, cells[name]) for name in self.cut_levels}
        for name in self.coded:
            if cells[name].dtype == "category":
                levels[name] = [level_name(level) for level in cells[name].cat.categories]
        if self.unplaced_levels:
            categorical = [name for name in names if cells[name].dtype.kind == "O"]
            if len(categorical) != len(self.unplaced_levels):
                raise ValueError(
                    f"The model was fitted on {len(self.unplaced_levels)} category columns, "
                    f"but the table has {categorical}. Give them the dtype 'category'."
                )
            levels |= dict(zip(categorical, self.unplaced_levels, strict=True))
        columns = (
            Column(label, "category", tuple(levels[name]), strict=True)
            if name in levels
            else Column(label)
            for name, label in zip(names, found, strict=True)
        )
        return Schema(tuple(columns), named)

    def _recover(self, name: str, cells: pd.Series) -> list[str]:
        start, count = self.cut_levels[name]
        levels = [level_name(level) for level in cells.astype("category").cat.categories]
        if name in self.levels and set(levels) <= set(self.levels[name]):
            return self.levels[name]
        if len(levels) != count or not "".join(levels).startswith(start):
            raise ValueError(
                f"The source model may have cut short the non-ASCII level names of column "
                f"{name!r}, so a level that it does not list cannot be taken for unseen. "
                f"Give it the dtype 'category' with the {count} levels of training, in order."
            )
        return levels
