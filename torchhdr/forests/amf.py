"""Aggregated Mondrian forests (Mourtada, Gaïffas and Scornet, 2021)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchhdr.core.checks import check_counts, check_limits, check_positive
from torchhdr.core.compiled import count_parts, run_in_parts
from torchhdr.forests import amf_cpu
from torchhdr.forests.draws import make_streams
from torchhdr.forests.holes import route_missing, stand_ins
from torchhdr.forests.storage import check_trees
from torchhdr.trees.columns import SourceColumns
from torchhdr.trees.forest import Forest
from torchhdr.trees.readers.nodes import largest_rounding_to

_ROWS_PER_CHUNK = 2**18  # each tree is read from memory once for each chunk
_FEW_ROWS = 8  # for these, waking threads costs more than it saves


class AggregatedMondrianForest:
    """Mondrian trees that grow row by row, each averaging exactly over all its prunings.

    Lengths are measured in each column's range up to the end of the batch, and squared errors
    in the target's variance so far, so nothing needs scaling. Rows are rounded to float32.

    Args:
        n_features: The number of columns.
        n_outputs: The number of classes, or of targets.
        dirichlet: The count that each class starts with in a node; None for regression.
        n_trees: The number of trees.
        step: A pruning's weight is its prior times ``exp(-step * loss)``.
        split_pure: Whether to cut a cell whose rows, with the new one, are all of one class.
            One that holds over 1/32 of the rows is cut anyway.
        charge_first_row: Whether a new node pays for its blind forecast of its first row.
        max_megabytes: When the nodes take this much, the trees stop growing but still learn.
        seed: The same one gives the same trees, on any number of threads.

    Example:
        >>> forest = AggregatedMondrianForest(1, 2, dirichlet=0.5)
        >>> x = np.linspace(0, 1, 200)[np.random.default_rng(0).permutation(200), None]
        >>> forest.learn(x, x[:, 0] > 0.5)
        >>> forest.predict(np.array([[0.1], [0.9]])).round(1)
        array([[1., 0.],
               [0., 1.]])
    """

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        *,
        dirichlet: float | None,
        n_trees: int = 10,
        step: float = 1.0,
        split_pure: bool = False,
        charge_first_row: bool = False,
        max_megabytes: float = 1024,
        seed: int = 0,
    ) -> None:
        check_counts(n_features=n_features, n_outputs=n_outputs, n_trees=n_trees)
        check_positive(dirichlet=dirichlet, step=step)
        check_limits(max_megabytes=max_megabytes)
        self.n_features, self.n_outputs, self.dirichlet = n_features, n_outputs, dirichlet
        self.step, self.split_pure, self.charge_first_row = step, split_pure, charge_first_row
        # The kernels take these in this order.
        self.nodes: dict[str, np.ndarray] = {
            "left": np.zeros((n_trees, 1), np.int32),
            "feature": np.zeros((n_trees, 1), np.int32),
            "threshold": np.zeros((n_trees, 1), np.float32),
            "share": np.ones((n_trees, 1)),  # of the weight that reaches a node, what stops there
            "record": np.zeros((n_trees, 1, 4)),
            "sums": np.zeros((n_trees, 1, n_outputs)),
            "box": np.zeros((n_trees, 1, 2, n_features), np.float32),
        }
        self.n_nodes = np.ones(n_trees, np.int64)
        self.streams = make_streams(seed, n_trees)  # fixed: each visit to a node branches off
        self.stand_in = np.full(n_features, np.nan)
        self.target_totals = np.zeros((2, n_outputs))  # of the targets, and their squared errors
        bytes_per_node = sum(array.nbytes for array in self.nodes.values())
        self.max_nodes = int(min(max_megabytes * 2**20 / bytes_per_node, 2**31 - 1))
        if self.max_nodes < 3:
            raise ValueError(
                f"max_megabytes must be at least {3 * bytes_per_node / 2**20:.2g}, "
                f"to give each tree one cut; got {max_megabytes}."
            )

    @property
    def n_rows(self) -> int:
        """How many rows it has learned."""
        return int(self.nodes["record"][0, 0, amf_cpu.COUNT])

    def learn(self, x: np.ndarray, y: np.ndarray) -> None:
        """Learn rows in order.

        Args:
            x: ``(n_rows, n_features)``, with NaN for missing.
            y: Labels ``(n_rows,)``, or targets ``(n_rows, n_outputs)``.
        """
        x, y = self._check_rows(x), np.asarray(y, np.float64)
        shape = (len(x), 1 if self.dirichlet else self.n_outputs)
        if y.shape != shape and (*y.shape, 1) != shape:
            raise ValueError(f"y must have shape {shape}; got {y.shape}.")
        if not np.isfinite(y).all():
            raise ValueError("The target holds NaN or infinity. Leave those rows out.")
        if self.dirichlet and ((y < 0) | (y >= self.n_outputs) | (y % 1 > 0)).any():
            raise ValueError(f"Labels must be integers from 0 to {self.n_outputs - 1}.")
        if not len(x):
            return
        self._place_stand_ins(x)
        x, y = self._fill(x), y.reshape(shape)
        low, high = self._ranges(x)
        for start in range(0, len(x), _ROWS_PER_CHUNK):
            chunk = slice(start, start + _ROWS_PER_CHUNK)
            self._learn_chunk(x[chunk], y[chunk], _inverse(high - low))

    def _learn_chunk(self, x: np.ndarray, y: np.ndarray, axis_weight: np.ndarray) -> None:
        self._reserve(int(self.n_nodes.max()) + 2 * len(x))
        if self.dirichlet:
            label, y = y[:, 0].astype(np.int64), np.empty((len(x), 0))
            rate = np.full((1, 1), float(self.step))
            first_loss = np.full(len(x), self.step * np.log(self.n_outputs))
        else:
            errors, variance = self._running_variance(y)
            label, rate = np.empty(0, np.int64), self.step / 2 * _inverse(variance)
            first_loss = (rate * errors).sum(1)
        run_in_parts(
            amf_cpu.learn_part,
            amf_cpu.learn_parts,
            count_parts() if len(x) > _FEW_ROWS else 1,
            *(*self.nodes.values(), self.n_nodes, self.streams),
            *(x, label, np.array(y, order="C"), axis_weight, rate),
            *(
                first_loss * self.charge_first_row,
                float(self.dirichlet or 0),
                bool(self.split_pure),
            ),
        )

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Give probabilities or values ``(n_rows, n_outputs)``, for ``x`` as in :meth:`learn`."""
        self._check_started()
        x = self._fill(self._check_rows(x))
        sums = np.zeros((len(x), self.n_outputs))
        run_in_parts(
            amf_cpu.predict_part,
            amf_cpu.predict_parts,
            count_parts() if len(x) > _FEW_ROWS else 1,
            *(array for name, array in self.nodes.items() if name != "box"),
            *(x, float(self.dirichlet or 0), sums),
        )
        return sums / len(self.n_nodes)

    def to_forest(self) -> Forest:
        """Give ordinary trees that predict the same: a leaf holds the mixture along its path."""
        self._check_started()
        roots, children, nodes = self._flatten("feature", "threshold", "share", "record", "sums")
        count, prior = nodes["record"][:, amf_cpu.COUNT], self.dirichlet or 0
        forecast = (nodes["sums"] + prior) / (count[:, None] + prior * self.n_outputs)
        value, remaining = np.zeros_like(forecast), np.full(len(count), 1 / len(roots))
        level = roots
        while len(level):
            taken = remaining[level] * nodes["share"][level]
            value[level] += taken[:, None] * forecast[level]
            remaining[level] -= taken
            parents = level[children[level, 0] != level]
            level, parents = children[parents].ravel(), parents.repeat(2)
            value[level], remaining[level] = value[parents], remaining[parents]
        feature, threshold = nodes["feature"], largest_rounding_to(nodes["threshold"])
        return Forest(
            columns=SourceColumns(self.n_features),
            roots=roots,
            children=children,
            feature=feature,
            threshold=threshold,
            missing_right=route_missing(self.stand_in[feature], threshold, count[children]),
            value=value,
            tree_group=np.zeros(len(roots), np.int64),
            base=np.zeros(self.n_outputs),
        )

    def __getstate__(self) -> dict[str, Any]:
        # Spare room takes no memory here, but would in a copy.
        return vars(self) | {"nodes": self._used_nodes()}

    def _used_nodes(self) -> dict[str, np.ndarray]:
        size = self.n_nodes.max()
        return {name: np.ascontiguousarray(array[:, :size]) for name, array in self.nodes.items()}

    def state(self) -> dict[str, np.ndarray]:
        """Give all that was learned, for :meth:`restore`."""
        others = ("n_nodes", "streams", "stand_in", "target_totals")
        return self._used_nodes() | {name: getattr(self, name) for name in others}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Take up the ``state`` of a forest that was made with the same arguments."""
        capacity = state["left"].shape[1]
        for name, own in self.state().items():
            is_nodes = name in self.nodes
            shape = (len(own), capacity, *own.shape[2:]) if is_nodes else own.shape
            if state[name].shape != shape:
                raise ValueError(f"{name} must have shape {shape}; got {state[name].shape}.")
            (self.nodes if is_nodes else vars(self))[name] = np.array(state[name], own.dtype)
        left, sizes = self.nodes["left"], self.n_nodes[:, None]
        unused = np.arange(capacity) >= sizes
        if sizes.min() < 1 or sizes.max() > capacity or left[unused].any():
            raise ValueError("The trees do not have their stated sizes.")
        if ((left < 0) | ((left > 0) & (left + 1 >= sizes))).any():
            raise ValueError("A node is out of range.")
        if self.nodes["feature"][unused].any():  # a new leaf would inherit it
            raise ValueError("A feature is out of range.")
        roots, children, nodes = self._flatten("feature")
        check_trees(roots, children, nodes["feature"], self.n_features)

    def _flatten(self, *names: str) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Lay the trees end to end; give their roots, children and these arrays."""
        used = np.arange(self.nodes["left"].shape[1]) < self.n_nodes[:, None]
        roots, left = np.cumsum(self.n_nodes) - self.n_nodes, self.nodes["left"][used][:, None]
        pairs = left + roots.repeat(self.n_nodes)[:, None] + np.arange(2)
        children = np.where(left > 0, pairs, np.arange(len(left))[:, None]).astype(np.int32)
        return roots, children, {name: self.nodes[name][used] for name in names}

    def _reserve(self, n_nodes: int) -> None:
        capacity = self.nodes["left"].shape[1]
        if capacity >= min(n_nodes, self.max_nodes):
            return
        capacity, n_used = min(max(n_nodes, 2 * capacity), self.max_nodes), self.n_nodes.max()
        larger = {
            name: np.zeros((len(array), capacity, *array.shape[2:]), array.dtype)
            for name, array in self.nodes.items()
        }
        for name, array in larger.items():
            array[:, :n_used] = self.nodes[name][:, :n_used]
            self.nodes[name] = array

    def _check_started(self) -> None:
        if not self.n_rows:
            raise RuntimeError("This forest has learned no row yet.")

    def _check_rows(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            x = np.array(x, np.float32, order="C")
        if x.ndim != 2 or x.shape[1] != self.n_features:
            raise ValueError(f"x must have shape (n_rows, {self.n_features}); got {x.shape}.")
        if np.isinf(x).any():
            raise ValueError("x holds values beyond 3e38. Use NaN for missing ones.")
        return x

    def _ranges(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each column's lowest and highest value, in these rows and all earlier ones."""
        low, high = self.nodes["box"][0, 0] if self.n_rows else x[[0, 0]]
        low, high = np.fmin(np.fmin.reduce(x), low), np.fmax(np.fmax.reduce(x), high)
        return low.astype(np.float64), high.astype(np.float64)

    def _place_stand_ins(self, x: np.ndarray) -> None:
        """Give a column a stand-in at its first hole, and keep it clear of later values."""
        if self.n_rows and not np.isnan(self.stand_in).all():
            self._move_stand_ins(x)
        new = np.isnan(x).any(0) & np.isnan(self.stand_in)
        if new.any():
            self.stand_in[new] = stand_ins(*self._ranges(x))[new].astype(np.float32)

    def _move_stand_ins(self, x: np.ndarray) -> None:
        """Move those whose gap these rows would halve, or whose column gets its first values.

        No cut lies below a stand-in, or in an empty column, so every row keeps its leaf.
        """
        box, low = self.nodes["box"], np.fmin.reduce(x).astype(np.float64)
        was_empty = box[0, 0, 1] == self.stand_in
        high = np.fmax(np.fmax.reduce(x), np.where(was_empty, np.nan, box[0, 0, 1]))
        wanted = stand_ins(low, high).astype(np.float32)
        crowded = low - self.stand_in < (low - wanted) / 2
        for column in np.flatnonzero(crowded | (was_empty & ~np.isnan(low))):
            ends = box[:, : self.n_nodes.max(), :, column]
            ends[ends == self.stand_in[column]] = wanted[column]
            self.stand_in[column] = wanted[column]

    def _fill(self, x: np.ndarray) -> np.ndarray:
        np.copyto(x, self.stand_in, where=np.isnan(x))
        return x

    def _running_variance(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each row's squared distance from the mean before it, and their mean so far."""
        counts = self.n_rows + np.arange(len(y))[:, None]
        divisor = np.maximum(counts, 1)
        sums = np.vstack([self.target_totals[0], y]).cumsum(0)
        errors = np.square(y - sums[:-1] / divisor) * (counts > 0)
        summed = np.vstack([self.target_totals[1], errors]).cumsum(0)
        self.target_totals = np.stack([sums[-1], summed[-1]])
        return errors, summed[1:] / divisor


def _inverse(values: np.ndarray) -> np.ndarray:
    return 1 / np.where(values > 1e-300, values, np.inf)
