"""Tree-initialized MLPs as scikit-learn estimators."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator
from torch import Tensor

from torchhdr.calibrate.calibrator import SMPCalibrator
from torchhdr.calibrate.ensemble import EnsemblePredictor
from torchhdr.core.checks import check_counts, check_limits
from torchhdr.estimators.inputs import draw_seed, resolve_device
from torchhdr.estimators.supervised import Classifier, Examples, Regressor, SupervisedEstimator
from torchhdr.trees.ensemble import Ensemble
from torchhdr.trees.forest import Cascade
from torchhdr.trees.readers import read_cascade
from torchhdr.trees.recipes import RECIPES, Recipe

if TYPE_CHECKING:
    from torchhdr.lightning.batches import Rows

_SCORING_BATCH = 512
_GPU_STEPS_PER_BATCH = 32  # Lightning takes longer over a batch than a GPU does over a step
_MIN_EPOCHS, _USUAL_EPOCHS = 10, 100
_MIN_STEPS, _MAX_CPU_STEPS = 3000, 8000  # the second is about four minutes on two cores
_MODULE_OPTIONS = (
    *("recipe", "n_members", "n_trees", "depth", "width", "dropout"),
    *("learning_rate", "patience"),
)


class _TreeMLPEstimator(SupervisedEstimator):
    """What the regressor and the classifier share."""

    def __init__(
        self,
        *,
        recipe: Recipe = "ensemble",
        forest: Any = "xgboost",
        categorical: Sequence[str | int] | None = None,
        n_members: int | None = None,
        n_trees: int | None = None,
        depth: int | None = None,
        width: int | None = None,
        dropout: float | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_epochs: int | None = None,
        patience: int | None = 5,
        time_limit: float | None = None,
        device: str = "auto",
        progress_bar: bool | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        """Set the options; those not listed here are :class:`torchhdr.lightning.TreeMLP`'s.

        Args:
            categorical: Names or positions of numeric columns that hold categories. Text,
                booleans and pandas categories need no listing.
            batch_size: If None, 256, or 64 under 2,000 rows.
            max_epochs: The most passes over the rows. If None, 100; but enough for 3,000
                steps on a small table, and on a CPU, no more than 8,000 steps or 10 passes.
            time_limit: Seconds from the start of ``fit`` after which no new step begins.
                The forests, one step and a last scoring always run.
            device: "cpu", "cuda", or "auto" for CUDA if there is one.
            progress_bar: If None, it shows in a terminal or a notebook.
            random_state: The same integer gives the same model on the same CPU.
        """
        self.recipe, self.forest, self.categorical = recipe, forest, categorical
        self.n_members, self.n_trees, self.depth, self.width = n_members, n_trees, depth, width
        self.dropout, self.learning_rate, self.batch_size = dropout, learning_rate, batch_size
        self.max_epochs, self.patience, self.time_limit = max_epochs, patience, time_limit
        self.device, self.progress_bar, self.random_state = device, progress_bar, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Grow the forests, train until the held-out loss stops falling, and calibrate.

        Args:
            X: A data frame, array or tensor. Text columns and NaN are taken as they are.
            y: The targets.
            sample_weight: A weight for each row. Rows of weight 0 are left out.
            eval_set: A pair ``(X, y)`` of other rows, to decide stopping and calibration.
                Without it, members hold out training rows. A fitted ``forest`` needs one
                that it never saw; the model is then never worse than the forest on those rows.
        """
        started = time.monotonic()
        # Importing Lightning takes seconds, and loading and predicting do without it.
        from torchhdr.estimators.training import train
        from torchhdr.lightning.batches import choose_batch_size, load_rows
        from torchhdr.lightning.tree_mlp import TreeMLP

        check_counts(max_epochs=self.max_epochs, batch_size=self.batch_size)
        check_limits(time_limit=self.time_limit)
        device, source = resolve_device(self.device), self._read_forest(eval_set)
        known = None if source is None else source.columns.schema_for(X)
        examples = self._read(X, y, sample_weight, schema=known)
        if source is None and (centred := examples.schema.recentred(examples.x)) != examples.schema:
            examples = self._read(X, y, sample_weight, schema=centred)
        schema, targets = examples.schema, examples.targets
        task, seed = targets[0].task, draw_seed(self.random_state)
        # Centring in float64 keeps a target such as a timestamp precise in float32.
        offset = examples.y.mean(0) if task == "regression" and not source else np.zeros(1)
        options = {name: getattr(self, name) for name in _MODULE_OPTIONS}
        options |= {"forest": source or self.forest, "n_classes": len(targets[0].classes) or None}
        with torch.inference_mode(False):
            rows, judges = _as_rows(examples, offset), None
            if eval_set is not None:
                others = self._read(*_as_pair(eval_set), schema=schema, targets=targets)
                judges = _as_rows(others, offset)
            module = TreeMLP(task, categorical=schema.categorical, seed=seed, **options)
            size = batch_size = choose_batch_size(self.batch_size, len(rows.x))
            if not (device.type == "cpu" or self.time_limit):
                module._rows_per_step, batch_size = size, size * _GPU_STEPS_PER_BATCH
            history = train(
                module,
                load_rows(rows, batch_size, shuffle=True),
                judges and load_rows(judges, max(_SCORING_BATCH, batch_size), shuffle=False),
                device=device,
                max_epochs=self.max_epochs or _count_epochs(-(-len(rows.x) // size), device),
                deadline=self.time_limit and started + self.time_limit,
                show_progress=self.progress_bar,
                seed=seed,
            )
            module.zero_grad()
            predictor = (
                EnsemblePredictor(module.network, torch.from_numpy(offset)).to(device).eval()
            )
            if judges is not None:
                predictor.calibrate_on_new_rows(judges.x.to(device), judges.target.to(device))
            elif source is None:
                rows = rows.to(device)
                predictor.calibrate_on_held_out_rows(rows.x, rows.target, rows.ids(), rows.weight)
        self._predictor, self.history_ = predictor, history
        self._remember(examples)
        return self

    def _read_forest(self, eval_set: Any) -> Cascade | None:
        if self.forest == "fitted":
            raise ValueError("A loaded model cannot refit its forest. Set forest again.")
        if isinstance(self.forest, str):
            return None
        # Cloning, as in a grid search, would unfit a forest that is not frozen.
        frozen = isinstance(self.forest, FrozenEstimator)
        source = read_cascade(self.forest.estimator if frozen else self.forest)
        if eval_set is None and self.patience is not None:
            raise ValueError(
                "A fitted forest may have seen any training row, so none can decide when to stop. "
                "Pass eval_set=(X, y) with rows that it never saw, or patience=None and max_epochs."
            )
        return source

    @property
    def network_(self) -> Ensemble:
        """The trained network. It predicts the targets less their means, before calibration."""
        return self._predictor.network

    @property
    def held_out_metrics_(self) -> dict[str, float]:
        """The metrics of the epoch that was kept, from the members that held each row out."""
        if self.patience is None or not self.history_:
            return self.history_[-1] if self.history_ else {}
        return min(self.history_, key=lambda metrics: metrics["loss"])

    @torch.inference_mode()
    def _predict(self, x: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(x).to(self.network_.target_mean)
        return self._predictor.predict(rows).double().numpy(force=True)

    def _as_module(self) -> EnsemblePredictor:
        return self._predictor

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        # The network's tensors keep their own names, so that a ForestMLP can load them.
        state = self._predictor.state_dict()
        return {name.removeprefix("network."): tensor for name, tensor in state.items()}, {
            "network": next(k for k, r in RECIPES.items() if r.network is type(self.network_)),
            "offset": self._predictor.offset,
            "history": self.history_,
        }

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        offset = torch.tensor(state["offset"], dtype=torch.float64)
        self._predictor = EnsemblePredictor(RECIPES[state["network"]].network(), offset).eval()
        own = ("calibrator.", "bands.", "shrinkage.")
        self._predictor.load_state_dict(
            {n if n.startswith(own) else f"network.{n}": tensor for n, tensor in tensors.items()}
        )
        self.history_ = state["history"]


def _count_epochs(steps_per_epoch: int, device: torch.device) -> int:
    epochs = max(_USUAL_EPOCHS, _MIN_STEPS // steps_per_epoch)
    if device.type == "cpu":
        return min(epochs, max(_MIN_EPOCHS, _MAX_CPU_STEPS // steps_per_epoch))
    return epochs


def _as_rows(examples: Examples, offset: np.ndarray) -> Rows:
    from torchhdr.lightning.batches import Rows

    x, y, weight = examples[:3]
    return Rows(
        torch.from_numpy(x).float(),
        torch.from_numpy(y - offset).float(),
        torch.arange(len(x), device="cpu"),
        None if weight is None else torch.from_numpy(weight / weight.mean()).float(),
    )


def _as_pair(eval_set: Any) -> Sequence[Any]:
    # XGBoost's users write a list of one pair.
    pair = eval_set[0] if isinstance(eval_set, list) and len(eval_set) == 1 else eval_set
    if not isinstance(pair, Sequence) or len(pair) != 2 or isinstance(pair[0], tuple):
        raise ValueError("eval_set must be one pair (X, y).")
    if not len(pair[1]):
        raise ValueError("eval_set has no rows.")
    return pair


class TreeMLPRegressor(Regressor, _TreeMLPEstimator):
    """Regression by an MLP initialized from trees, for one target or several.

    Attributes:
        schema_: The kind of each column, and the levels of each category.
        history_: The held-out metrics after each epoch.
    """

    _several_targets = True

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Give lower and upper ends, along a last axis of 2, from the held-out errors.

        About ``coverage`` of new rows fall inside, on average over rows like the held-out ones.
        """
        values, bands = self._predict(self._encode(X)), self._predictor.bands
        if bands is None:
            raise ValueError("No row was held out to size intervals. Fit again, with an eval_set.")
        half = (
            bands(torch.from_numpy(values) - self._predictor.offset.cpu(), coverage).cpu().numpy()
        )
        return self._like_target(np.stack([values - half, values + half], -1))


class TreeMLPClassifier(Classifier, _TreeMLPEstimator):
    """Classification by an MLP initialized from trees; attributes as in the regressor."""

    @property
    def calibrator_(self) -> SMPCalibrator | None:
        """What calibrates the probabilities; None if that did not help on the held-out rows."""
        return self._predictor.calibrator
