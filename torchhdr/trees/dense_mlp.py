"""The dense recipe of the paper, and the same network initialized at random."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchhdr.core.checks import check_choice, check_positive
from torchhdr.core.fitted import empty_linear
from torchhdr.core.scaling import observed_moments
from torchhdr.core.tasks import Task
from torchhdr.trees.ensemble import Ensemble
from torchhdr.trees.grow import FOREST_KINDS, check_codes, grow_forest
from torchhdr.trees.head_inputs import DenseInputs
from torchhdr.trees.init import init_mlp_

# What the authors tuned for housing.
_N_LAYERS, _SHARPNESS, _LEAF_SHARPNESS, _LEARNING_RATE = 4, 575.0, 5.6, 1.1e-5
_RANDOM_LEARNING_RATE = 3e-4


class DenseMLP(Ensemble):
    """A plain MLP on standardized inputs, as in Lutz, Arnould, Boyer and Scornet (2023).

    Its first two layers start as a forest's splits and leaves, and then every weight
    trains. Holes are filled and flagged, and categories are one-hot coded. It is an
    :class:`Ensemble` of one member.
    """

    _settings = (*Ensemble._settings, "from_trees")
    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.from_trees = True
        self.inputs = DenseInputs()
        self.register_empty("mean", "scale")
        self.layers = nn.ModuleList(empty_linear() for _ in range(_N_LAYERS))

    @classmethod
    def from_data(
        cls,
        x: Tensor,
        y: Tensor,
        *,
        task: Task,
        forest: Any = "xgboost",
        categorical: Sequence[int] = (),
        n_classes: int | None = None,
        weight: Tensor | None = None,
        row_id: Tensor | None = None,
        n_trees: int | None = None,
        depth: int = 3,
        width: int = 2048,
        seed: int = 0,
    ) -> Self:
        """Build an untrained network; arguments are as in :meth:`ForestMLP.from_data`.

        With ``forest=None`` it is a ReLU network with torch's random initialization.
        By default a grown forest has as many trees as ``width`` can hold.
        """
        check_positive(n_trees=n_trees, depth=depth, width=width)
        x = x.detach().to(torch.get_default_dtype())
        network = cls()
        network.n_members, network.from_trees = 1, forest is not None
        n_outputs = network._adopt_data(x, y, task, n_classes)
        fitted = forest is not None and not isinstance(forest, str)
        check_codes(x, categorical)
        network.mean, network.scale = observed_moments(x)
        network.inputs = DenseInputs.from_data(x, () if fitted else categorical)
        inputs = network._prepare(x)
        widths = [network.inputs.width, *[width] * (_N_LAYERS - 1), n_outputs]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for layer, (n_in, n_out) in zip(network.layers, pairwise(widths), strict=True):
                layer.load_state_dict(nn.Linear(n_in, n_out).state_dict())
        network.to(x.device)
        initialize = partial(init_mlp_, sharpness=_SHARPNESS, leaf_sharpness=_LEAF_SHARPNESS)
        if fitted:
            initialize(network.layers, forest, x, scaled=inputs)
        elif forest is not None:
            check_choice("forest", forest, FOREST_KINDS)
            rows = network._rows_to_grow_on(len(x), row_id)[0].to(x.device)
            grown = grow_forest(
                inputs[rows],
                network._standardize(y[rows]),
                None if weight is None else weight[rows],
                task=task,
                n_outputs=n_outputs,
                kind=forest,
                n_trees=n_trees or max(1, width >> depth),
                depth=depth,
                categorical=(),
                seed=seed,
            )
            initialize(network.layers, grown, inputs)
        return network

    def _prepare(self, x: Tensor) -> Tensor:
        inputs: Tensor = self.inputs(x, (x.to(self.mean.dtype) - self.mean) / self.scale)
        return inputs

    @property
    def _activations_per_row(self) -> int:
        return max(len(weight) for weight in self.parameters())

    def _score(self, x: Tensor) -> Tensor:
        activation = torch.tanh if self.from_trees else torch.relu
        first, *hidden, last = self.layers
        # In 16 bits, a sharp split would fall on the wrong side of its threshold.
        with torch.autocast(x.device.type, enabled=False):
            units = activation(first(self._prepare(x[0])))
        for layer in hidden:
            units = activation(layer(units))
        scores: Tensor = last(units)
        return scores[:, None]

    def parameter_groups(self, learning_rate: float | None = None) -> list[dict[str, Any]]:
        """Give one group, without weight decay."""
        default = _LEARNING_RATE if self.from_trees else _RANDOM_LEARNING_RATE
        return [{"params": [*self.parameters()], "lr": learning_rate or default, "weight_decay": 0}]
