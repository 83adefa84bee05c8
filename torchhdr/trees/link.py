"""From a forest's raw scores to what its library predicts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

SMALLEST_GAP = 1e-6  # between two of XGBoost's expectiles


def _increasing(scores: Tensor) -> Tensor:
    gaps = functional.softplus(scores[..., 1:]) + SMALLEST_GAP
    return torch.cat([scores[..., :1], gaps], -1).cumsum(-1)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda scores: scores,
    "sigmoid": torch.sigmoid,
    "softmax": lambda scores: scores.softmax(-1),
    "exp": torch.exp,
    "expm1": torch.expm1,
    "softplus": functional.softplus,
    "signed_square": lambda scores: scores * scores.abs(),
    "step": lambda scores: (scores > 0).to(scores.dtype),
    "sorted": lambda scores: scores.sort(-1).values,
    "increasing": _increasing,
    "ratio": lambda scores: scores[..., :-1] / scores[..., -1:],
}


@dataclass(frozen=True)
class Link:
    """Compute ``function(scale * scores)``, laid out as the source lays out its predictions.

    Attributes:
        function: The name of the inverse link.
        scale: A factor on the scores.
        classifier: Whether a lone output is a probability, to be joined by its complement.
        n_label_columns: Above 1, the outputs are class probabilities for that many targets.
    """

    function: str = "identity"
    scale: float = 1.0
    classifier: bool = False
    n_label_columns: int = 1

    def __call__(self, scores: Tensor) -> Tensor:
        prediction = _FUNCTIONS[self.function](self.scale * scores)
        if self.n_label_columns > 1:
            return prediction.unflatten(-1, (self.n_label_columns, -1)).movedim(-2, 0)
        if prediction.shape[-1] > 1:
            return prediction
        if self.classifier:
            return torch.cat([1 - prediction, prediction], -1)
        return prediction.squeeze(-1)
