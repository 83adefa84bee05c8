"""Tree-initialized MLPs as scikit-learn estimators."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchhdr.core.checks import check_choice, check_positive
from torchhdr.estimators.inputs import draw_seed, resolve_device
from torchhdr.estimators.supervised import Classifier, Regressor, SupervisedEstimator
from torchhdr.trees.grow import FOREST_KINDS, ForestKind
from torchhdr.trees.recipes import RECIPES, Recipe

_MODULE_OPTIONS = (
    *("recipe", "forest", "n_members", "n_trees", "depth", "width", "dropout"),
    *("learning_rate", "patience"),
)


class _TreeMLPEstimator(SupervisedEstimator):
    """What the regressor and the classifier share."""

    def __init__(
        self,
        *,
        recipe: Recipe = "ensemble",
        forest: ForestKind = "xgboost",
        categorical: Sequence[str | int] | None = None,
        n_members: int | None = None,
        n_trees: int | None = None,
        depth: int | None = None,
        width: int | None = None,
        dropout: float | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_epochs: int = 100,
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
            max_epochs: The most passes over the rows.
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the forests, and train until the held-out loss stops falling.

        Args:
            X: A data frame, array or tensor. Text columns and NaN are taken as they are.
            y: The targets.
            sample_weight: A weight for each row. Rows of weight 0 are left out.
        """
        started = time.monotonic()
        # Importing Lightning takes seconds, and loading and predicting do without it.
        from torchhdr.estimators.training import train
        from torchhdr.lightning.batches import Rows, load_rows
        from torchhdr.lightning.tree_mlp import TreeMLP

        check_choice("forest", self.forest, FOREST_KINDS)
        check_positive(
            max_epochs=self.max_epochs, batch_size=self.batch_size, time_limit=self.time_limit
        )
        device, examples = resolve_device(self.device), self._read(X, y, sample_weight)
        x, encoded, weight, schema, targets = examples
        task = targets[0].task
        # Centring in float64 keeps a target such as a timestamp precise in float32.
        offset = encoded.mean(0) if task == "regression" else np.zeros(1)

        seed = draw_seed(self.random_state)
        options = {name: getattr(self, name) for name in _MODULE_OPTIONS}
        n_classes = len(targets[0].classes) or None
        with torch.inference_mode(False):
            rows = Rows(
                torch.from_numpy(x).float(),
                torch.from_numpy(encoded - offset).float(),
                torch.arange(len(x)),
                None if weight is None else torch.from_numpy(weight / weight.mean()).float(),
            )
            module = TreeMLP(
                task, categorical=schema.categorical, n_classes=n_classes, seed=seed, **options
            )
            history = train(
                module,
                load_rows(rows, self.batch_size, shuffle=True),
                device=device,
                max_epochs=self.max_epochs,
                deadline=self.time_limit and started + self.time_limit,
                show_progress=self.progress_bar,
                seed=seed,
            )
            module.zero_grad()
            self.network_ = module.network.to(device).eval()
        self.history_, self._offset = history, offset
        self._remember(examples)
        return self

    @property
    def held_out_metrics_(self) -> dict[str, float]:
        """The metrics of the epoch that was kept, from the members that held each row out."""
        if self.patience is None or not self.history_:
            return self.history_[-1] if self.history_ else {}
        return min(self.history_, key=lambda metrics: metrics["loss"])

    def _predict(self, x: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(x).to(self.network_.target_mean)
        return self.network_.predict(rows).double().numpy(force=True) + self._offset

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.network_.state_dict(), {
            "network": next(k for k, r in RECIPES.items() if r.network is type(self.network_)),
            "offset": self._offset,
            "history": self.history_,
        }

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.network_ = RECIPES[state["network"]].network().eval()
        self.network_.load_state_dict(tensors)
        self.history_ = state["history"]
        self._offset = np.array(state["offset"])


class TreeMLPRegressor(Regressor, _TreeMLPEstimator):
    """Regression by an MLP initialized from trees, for one target or several.

    Attributes:
        network_: The trained :class:`ForestMLP`, or dense network. It predicts the targets
            less their training means.
        schema_: The kind of each column, and the levels of each category.
        history_: The held-out metrics after each epoch.
    """

    _several_targets = True


class TreeMLPClassifier(Classifier, _TreeMLPEstimator):
    """Classification by an MLP initialized from trees; attributes as in the regressor."""
