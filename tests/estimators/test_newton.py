import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, LogisticRegression

import torchhdr
from tests.online.streams import gaussian_rows, labelled_rows
from torchhdr import StochasticNewtonClassifier, StochasticNewtonRegressor


@pytest.mark.parametrize("averaged", [False, True])
def test_regressor_matches_least_squares(averaged):
    x, y = gaussian_rows(70_000, missing=0)
    model, peer = StochasticNewtonRegressor(averaged=averaged), LinearRegression().fit(x, y)
    model.partial_fit(x[:10], y[:10]).partial_fit(x[10:], y[10:])
    tolerance = 5e-3 if averaged else 1e-9  # a standard error is 5e-3
    assert_allclose([model.intercept_, *model.coef_], [peer.intercept_, *peer.coef_], 0, tolerance)
    assert model.n_samples_seen_ == 70_000


@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_small_table_gets_the_penalized_batch_fit(n_classes):
    x, y, _ = labelled_rows(400, n_classes)
    model = StochasticNewtonClassifier(penalty=2.0).fit(x, y)
    rows = np.c_[np.ones(400), (x - x.mean(0)) / x.std(0)]
    peer = LogisticRegression(alpha=2.0, fit_intercept=False, tol=1e-10, max_iter=999).fit(rows, y)
    assert_allclose(model.predict_proba(x), peer.predict_proba(rows), atol=1e-5)
    assert_allclose(model.decision_function(x), (x @ model.coef_.T + model.intercept_).squeeze())


def test_a_table_sorted_by_class_is_learned_as_well():
    x, y, truth = labelled_rows(10_000, 3)
    model = StochasticNewtonClassifier().fit(x[y.argsort()], np.sort(y))
    assert abs(model.predict_proba(x) - truth).mean() < 0.015


def test_a_stream_takes_named_classes_and_survives_mistakes_and_saving(tmp_path):
    x, y, _ = labelled_rows(300, 3)
    names = np.array(["ash", "elm", "oak"])
    model = StochasticNewtonClassifier().partial_fit(x[:1], names[y[:1]], classes=names)
    model.save(tmp_path / "model")
    for arguments, message in [
        ((x, np.full(300, "yew")), "not one of"),
        ((x[:, :2], names[y]), "2 features"),
        ((x, names[y], ["ash", "elm"]), "classes is"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    with pytest.raises(ValueError, match="never observed"):
        model.fit(np.c_[x, y * np.nan], y)
    loaded = torchhdr.load(tmp_path / "model").partial_fit(x, names[y], classes=names)
    assert_array_equal(loaded.coef_, model.partial_fit(x, names[y]).coef_)
    assert (model.predict(x) == names[y]).mean() > 0.5
