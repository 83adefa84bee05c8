"""Where soft splits sit among the data, and how sharp they are."""

import torch
from torch import Tensor

# tanh runs from -0.96 to 0.96 over the span that sets a split's sharpness.
_SWING = 4.0
_N_NEIGHBOURS = 2
# A threshold beyond all data, such as infinity, must stay finite in float32 arithmetic.
_FAR = 1e30


def place_splits(
    feature: Tensor, threshold: Tensor, forest: Tensor, x: Tensor, scaled: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Centre each threshold between the data values around it, and give it a sharpness.

    XGBoost's thresholds are data values, where tanh would give 0. Sharpness is 4 over the
    distance from the second threshold below to the second above, among that forest's
    thresholds on that feature. The ends of the data stand in where those run out.

    Args:
        feature: ``(n_splits,)``.
        threshold: ``(n_splits,)``; a row goes right if it is above.
        forest: ``(n_splits,)``, the number of the forest that each split belongs to.
        x: ``(n_rows, n_features)``, with NaN for missing.
        scaled: An increasing image of each column of ``x``, in whose units results are wanted.

    Returns:
        Centres and sharpnesses, in float64.
    """
    centre, sharpness = threshold.clamp(-_FAR, _FAR), torch.ones_like(threshold)
    for column in feature.unique().tolist():
        here = (feature == column).nonzero().flatten()
        observed = x[:, column].isfinite()
        values, order = x[observed, column].double().sort()
        if not len(values):
            continue
        images = values if scaled is None else scaled[observed, column][order].double()
        above = torch.searchsorted(values, threshold[here], right=True)
        middle = (images[(above - 1).clamp(min=0)] + images[above.clamp(max=len(values) - 1)]) / 2
        span = _neighbour_span(middle, forest[here], images[0], images[-1])
        sharpness[here] = _SWING / torch.where(span > 0, span, 1.0)

        # With all rows on one side, keep the threshold clear of the last of them.
        own = centre[here] if scaled is None else middle
        clearance = _SWING / sharpness[here]
        middle = torch.where(above == 0, own.minimum(middle - clearance), middle)
        centre[here] = torch.where(above == len(values), own.maximum(middle + clearance), middle)
    return centre, sharpness


def _neighbour_span(centre: Tensor, forest: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    values, rank = centre.unique(return_inverse=True)
    keys, position = (forest * len(values) + rank).unique(return_inverse=True)

    def neighbour(offset: int, end: Tensor) -> Tensor:
        index = position + offset
        key = keys[index.clamp(0, len(keys) - 1)]
        exists = (index >= 0) & (index < len(keys)) & (key // len(values) == forest)
        return torch.where(exists, values[key % len(values)], end)

    return neighbour(_N_NEIGHBOURS, highest) - neighbour(-_N_NEIGHBOURS, lowest)
