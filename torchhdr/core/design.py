"""The indicators that a linear model takes: of levels, and of holes."""

import torch
from torch import Tensor

from torchhdr.core.schema import Schema

MAX_WIDTH = 5000


def with_indicators(schema: Schema, x: Tensor, *, drop_first: bool = False) -> Tensor:
    """Replace each category in ``(*, n_features)`` by indicators, all NaN where it is missing.

    Without categories, this is ``x`` itself.
    """
    widths = [len(c.levels) - drop_first if c.kind == "category" else 1 for c in schema.features]
    if sum(widths) > MAX_WIDTH:
        widest = schema.features[widths.index(max(widths))].name
        raise ValueError(
            f"With a column for each level, the table has {sum(widths):,} columns, {max(widths):,} "
            f"of them for {widest!r}; the limit is {MAX_WIDTH:,}. Drop some, or group rare levels."
        )
    if not schema.categorical:
        return x
    parts = list(x.split(1, -1))
    for i in schema.categorical:
        levels = torch.arange(widths[i], device=x.device) + int(drop_first)
        parts[i] = torch.where(parts[i].isnan(), parts[i], parts[i] == levels)
    return torch.cat(parts, -1)


def columns_to_flag(x: Tensor) -> Tensor:
    """Give the columns that have holes; of those that go missing together, only the first."""
    masks = x.isnan().T.contiguous().numpy(force=True)
    first = {mask.tobytes(): i for i, mask in reversed(list(enumerate(masks))) if mask.any()}
    return torch.tensor(sorted(first.values()), dtype=torch.long, device=x.device)
