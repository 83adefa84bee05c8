"""Tree-initialized MLPs as scikit-learn estimators."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchhdr.core.checks import check_choice, check_positive
from torchhdr.core.schema import as_frame
from torchhdr.estimators.inputs import check_weights, draw_seed, resolve_device, target_columns
from torchhdr.estimators.saving import SavedEstimator
from torchhdr.tables.infer import infer_schema
from torchhdr.tables.target import Target
from torchhdr.trees.grow import FOREST_KINDS, ForestKind
from torchhdr.trees.recipes import RECIPES, Recipe

_MODULE_OPTIONS = (
    *("recipe", "forest", "n_members", "n_trees", "depth", "width", "dropout"),
    *("learning_rate", "patience"),
)


class _TreeMLPEstimator(SavedEstimator):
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

    def _describe_targets(self, columns: list[pd.Series]) -> list[Target]:
        raise NotImplementedError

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
        device, frame = resolve_device(self.device), as_frame(X)
        columns = target_columns(y, len(frame), several=isinstance(self, RegressorMixin))
        weight = None
        if sample_weight is not None:
            weight = check_weights(sample_weight, len(frame))
            frame, columns = frame[weight > 0], [cells[weight > 0] for cells in columns]
            weight = weight[weight > 0] / weight[weight > 0].mean()
        schema = infer_schema(frame, self.categorical)
        targets = self._describe_targets(columns)
        encoded = np.stack([t.encode(cells) for t, cells in zip(targets, columns, strict=True)], 1)
        task = targets[0].task
        # Centring in float64 keeps a target such as a timestamp precise in float32.
        offset = encoded.mean(0) if task == "regression" else np.zeros(1)

        seed = draw_seed(self.random_state)
        options = {name: getattr(self, name) for name in _MODULE_OPTIONS}
        n_classes = len(targets[0].classes) or None
        with torch.inference_mode(False):
            rows = Rows(
                torch.from_numpy(schema.encode_finite(frame)),
                torch.from_numpy(encoded - offset).float(),
                torch.arange(len(frame)),
                None if weight is None else torch.from_numpy(weight).float(),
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
        self.schema_, self.targets_, self.history_ = schema, targets, history
        self._offset = offset
        return self

    @property
    def held_out_metrics_(self) -> dict[str, float]:
        """The metrics of the epoch that was kept, from the members that held each row out."""
        if self.patience is None or not self.history_:
            return self.history_[-1] if self.history_ else {}
        return min(self.history_, key=lambda metrics: metrics["loss"])

    def _predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        x = torch.from_numpy(self.schema_.encode_finite(X)).to(self.network_.target_mean.device)
        return self.network_.predict(x).double().numpy(force=True)

    def _export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.network_.state_dict(), {
            "network": next(k for k, r in RECIPES.items() if r.network is type(self.network_)),
            "targets": [target.to_dict() for target in self.targets_],
            "offset": self._offset,
            "history": self.history_,
        }

    def _restore(self, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.network_ = RECIPES[state["network"]].network().eval()
        self.network_.load_state_dict(tensors)
        self.history_ = state["history"]
        self.targets_ = [Target.from_dict(target) for target in state["targets"]]
        self._offset = np.array(state["offset"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = isinstance(self, RegressorMixin)
        return tags


class TreeMLPRegressor(RegressorMixin, _TreeMLPEstimator):
    """Regression by an MLP initialized from trees, for one target or several.

    Attributes:
        network_: The trained :class:`ForestMLP`, or dense network. It predicts the targets
            less their training means.
        schema_: The kind of each column, and the levels of each category.
        history_: The held-out metrics after each epoch.
    """

    def _describe_targets(self, columns: list[pd.Series]) -> list[Target]:
        return [Target(str(cells.name)) for cells in columns]

    def predict(self, X: Any) -> np.ndarray:
        """Give values of shape ``(n_rows,)``, or ``(n_rows, n_targets)`` for several targets."""
        values = self._predict(X) + self._offset
        return values[:, 0] if values.shape[1] == 1 else values


class TreeMLPClassifier(ClassifierMixin, _TreeMLPEstimator):
    """Classification by an MLP initialized from trees; attributes as in the regressor."""

    def _describe_targets(self, columns: list[pd.Series]) -> list[Target]:
        cells = columns[0]
        if cells.dtype.kind == "f" and cells.nunique() > 2 and (cells.dropna() % 1 > 0).any():
            raise ValueError(
                f"Unknown label type: the target {cells.name!r} is continuous. Use regression."
            )
        return [Target.of_classes(str(cells.name), cells)]

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of ``predict_proba``'s columns."""
        classes = self.targets_[0].classes
        return np.array(classes, object if any(isinstance(c, str) for c in classes) else None)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give probabilities of shape ``(n_rows, n_classes)``."""
        probabilities = self._predict(X)
        return np.asarray(probabilities / probabilities.sum(1, keepdims=True))

    def predict(self, X: Any) -> np.ndarray:
        """Give each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])
