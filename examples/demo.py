"""Train MLPs that start as XGBoost trees on real data, and score them beside XGBoost."""

from sklearn import datasets, metrics
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier, XGBRegressor

from torchhdr import TreeMLPClassifier, TreeMLPRegressor, TreeNetwork

XGBOOST = {"n_estimators": 1000, "learning_rate": 0.05, "max_depth": 3, "subsample": 0.8}


def compare(name: str, *, classes: bool, time_limit: float = 30) -> None:
    """Fit both on 80% of one of scikit-learn's own tables, and print test scores."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=1)
    print(f"\n{name}: {len(x)} training rows, {x.shape[1]} columns")

    x_fit, x_val, y_fit, y_val = train_test_split(x, y, test_size=0.2, random_state=1)
    booster = (XGBClassifier if classes else XGBRegressor)(**XGBOOST, early_stopping_rounds=30)
    booster.fit(x_fit, y_fit, eval_set=[(x_val, y_val)], verbose=False)
    expected = booster.predict_proba(x_test) if classes else booster.predict(x_test)
    difference = abs(TreeNetwork.from_model(booster).predict(x_test).numpy() - expected).max()
    print(
        f"XGBoost as an exact network: predictions differ by at most {difference:.0e}", flush=True
    )

    estimator = TreeMLPClassifier if classes else TreeMLPRegressor
    mlp = estimator(time_limit=time_limit, progress_bar=True).fit(x, y)
    for label, model in [("XGBoost", booster), ("TreeMLP", mlp)]:
        if classes:
            loss = metrics.log_loss(y_test, model.predict_proba(x_test))
            print(f"{label}  log loss {loss:.3f}  accuracy {model.score(x_test, y_test):.3f}")
        else:
            error = metrics.root_mean_squared_error(y_test, model.predict(x_test))
            print(f"{label}  RMSE {error:.1f}  R2 {model.score(x_test, y_test):.3f}")


if __name__ == "__main__":
    compare("digits", classes=True)
    compare("diabetes", classes=False)
