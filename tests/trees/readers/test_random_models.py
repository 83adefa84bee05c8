import lightgbm as lgb
import numpy as np
import torch
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble

from tests.data import assert_reproduces, classes, hard_rows


def make_model(library, classifier, n_trees, depth, categorical):
    kind = "Classifier" if classifier else "Regressor"
    if library == "xgboost":
        types = ["c" if flag else "q" for flag in categorical]
        return getattr(xgb, f"XGB{kind}")(
            n_estimators=n_trees, max_depth=depth, feature_types=types, enable_categorical=True
        )
    if library == "lightgbm":
        return getattr(lgb, f"LGBM{kind}")(
            n_estimators=n_trees,
            max_depth=depth,
            min_child_samples=2,
            categorical_column=np.flatnonzero(categorical).tolist(),
            verbose=-1,
        )
    if library == "HistGradientBoosting":
        return getattr(ensemble, library + kind)(
            max_iter=n_trees, max_depth=depth, min_samples_leaf=2, categorical_features=categorical
        )
    return getattr(ensemble, library + kind)(n_trees, max_depth=depth, random_state=0)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    library=st.sampled_from(
        ["xgboost", "lightgbm", "HistGradientBoosting", "RandomForest", "ExtraTrees"]
    ),
    n_classes=st.sampled_from([0, 2, 4]),
    n_trees=st.integers(1, 6),
    depth=st.integers(1, 8),
    categorical=st.lists(st.booleans(), min_size=1, max_size=5),
    missing=st.sampled_from([0.0, 0.3]),
    seed=st.integers(0, 2**16),
)
def test_random_model_is_reproduced(library, n_classes, n_trees, depth, categorical, missing, seed):
    generator = np.random.default_rng(seed)
    z = generator.normal(size=(150, len(categorical)))
    y = np.sin(3 * z).sum(1) + generator.normal(size=len(z))
    numbers = z.round(seed % 3) * 10.0 ** generator.integers(-6, 7, z.shape[1])
    x = np.where(categorical, np.abs(4 * z).round(), numbers)
    x[generator.random(x.shape) < missing] = np.nan
    model = make_model(library, n_classes > 0, n_trees, depth, categorical)
    model.fit(x, classes(y, n_classes) if n_classes else y)

    rows = hard_rows(x)
    rows[generator.random(rows.shape) < 0.1] = np.nan
    network = assert_reproduces(model, rows)

    # The tensor walk, which other devices take, finds the same leaves as the compiled one.
    coded = network.codes(torch.from_numpy(rows))
    assert torch.equal(network.trees.splits.walk(coded), network.trees.splits(coded).long())
