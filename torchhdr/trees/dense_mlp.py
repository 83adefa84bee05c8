"""The dense recipe of the paper, and the same network initialized at random."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchhdr.core.checks import as_floats, check_choice, check_counts
from torchhdr.core.fitted import empty_linear
from torchhdr.core.scaling import observed_moments
from torchhdr.core.tasks import Task
from torchhdr.trees.ensemble import Ensemble
from torchhdr.trees.grow import FOREST_KINDS, check_codes, grow_forest
from torchhdr.trees.head_inputs import DenseInputs
from torchhdr.trees.init import init_mlp_
from torchhdr.trees.readers import read_cascade

# What the authors tuned for housing.
_N_LAYERS, _SHARPNESS, _LEAF_SHARPNESS, _LEARNING_RATE = 4, 575.0, 5.6, 1.1e-5
_RANDOM_LEARNING_RATE = 3e-4
_LAYERS_PER_LEVEL = 3
_DEPTH, _CASCADE_DEPTH = 3, 5
_CASCADE_SHARPNESS = 20.0  # its later splits read units that move in training


class DenseMLP(Ensemble):
    """A plain MLP on standardized inputs, as in Lutz, Arnould, Boyer and Scornet (2023).

    Its first two layers start as a forest's splits and leaves, and then every weight
    trains. Holes are filled and flagged, and categories are one-hot coded. It is an
    :class:`Ensemble` of one member. Each further level of a cascade adds three layers.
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
        self.register_load_state_dict_pre_hook(_count_layers)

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
        depth: int | None = None,
        width: int = 2048,
        seed: int = 0,
    ) -> Self:
        """Build an untrained network; arguments are as in :meth:`ForestMLP.from_data`.

        With ``forest=None`` it is a ReLU network with torch's random initialization.
        By default a grown forest has as many trees as ``width`` can hold.

        ``forest`` may also be a fitted cascade, or a function that grows one, such as
        :func:`torchhdr.forests.deep.grow_cascade`. ``depth`` is then 5 by default, and else 3.
        """
        check_counts(n_trees=n_trees, depth=depth, width=width)
        x = as_floats(x).detach().to(torch.get_default_dtype())
        y = as_floats(y).to(x.device)
        network = cls()
        network.n_members, network.from_trees = 1, forest is not None
        n_outputs = network._adopt_data(x, y, task, n_classes)
        fitted = not (forest is None or isinstance(forest, str) or callable(forest))
        check_codes(x, categorical)
        network.mean, network.scale = observed_moments(x)
        network.inputs = DenseInputs.from_data(x, () if fitted else categorical)
        inputs = network._prepare(x)
        cascade = read_cascade(forest) if fitted else None
        if forest is not None and not fitted:
            if callable(forest):
                # Beside the leaves, a cascade's layers carry the inputs.
                grow, depth, room = forest, depth or _CASCADE_DEPTH, width - inputs.shape[1]
            else:
                check_choice("forest", forest, FOREST_KINDS)
                grow = partial(grow_forest, kind=forest, categorical=())
                depth, room = depth or _DEPTH, width
            rows = network._rows_to_grow_on(len(x), row_id)[0].to(x.device)
            grown = grow(
                inputs[rows],
                network._standardize(y[rows]),
                None if weight is None else weight.to(x.device)[rows],
                task=task,
                n_outputs=n_outputs,
                n_trees=n_trees or max(1, room >> depth),
                depth=depth,
                seed=seed,
            )
            cascade = read_cascade(grown)

        n_layers = _N_LAYERS + (_LAYERS_PER_LEVEL * (len(cascade.levels) - 1) if cascade else 0)
        widths = [network.inputs.width, *[width] * (n_layers - 1), n_outputs]
        network.layers = nn.ModuleList(empty_linear() for _ in range(n_layers))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for layer, (n_in, n_out) in zip(network.layers, pairwise(widths), strict=True):
                layer.load_state_dict(nn.Linear(n_in, n_out, device="cpu").state_dict())
        network.to(x.device)
        if cascade:
            init_mlp_(
                network.layers,
                cascade,
                x if fitted else inputs,
                scaled=inputs if fitted else None,
                sharpness=_SHARPNESS if n_layers == _N_LAYERS else _CASCADE_SHARPNESS,
                leaf_sharpness=_LEAF_SHARPNESS,
            )
        return network

    def _prepare(self, x: Tensor) -> Tensor:
        inputs: Tensor = self.inputs(x, (x.to(self.mean.dtype) - self.mean) / self.scale)
        return inputs

    @property
    def _activations_per_row(self) -> int:
        return max(len(weight) for weight in self.parameters())

    def _score(self, x: Tensor) -> Tensor:
        activation = torch.tanh if self.from_trees else torch.relu
        *up_to_splits, leaves, hidden, last = self.layers
        # In 16 bits, a sharp split would fall on the wrong side of its threshold.
        with torch.autocast(x.device.type, enabled=False):
            units = self._prepare(x[0])
            for layer in up_to_splits:
                units = activation(layer(units))
        scores: Tensor = last(activation(hidden(activation(leaves(units)))))
        return scores[:, None]

    def parameter_groups(self, learning_rate: float | None = None) -> list[dict[str, Any]]:
        """Give one group, without weight decay."""
        default = _LEARNING_RATE if self.from_trees else _RANDOM_LEARNING_RATE
        return [{"params": [*self.parameters()], "lr": learning_rate or default, "weight_decay": 0}]


def _count_layers(network: DenseMLP, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Take as many layers as the incoming state has."""
    count = sum(key.startswith(f"{prefix}layers.") and key.endswith(".weight") for key in state)
    if count >= _N_LAYERS and count != len(network.layers):
        network.layers = nn.ModuleList(empty_linear() for _ in range(count)).to(network.mean)
