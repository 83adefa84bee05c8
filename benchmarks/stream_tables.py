"""Linear prediction and confidence intervals on real tables with 30% of their cells missing."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from benchmarks.common import load_table, make_parser, print_header, print_row
from benchmarks.stream_risk import MASKS, correlations
from torchhdr import DebiasedSGDRegressor, PatternRegressor
from torchhdr.estimators.design import design_matrix
from torchhdr.tables.infer import infer_schema

TABLES = ("housing", "diamonds", "concrete", "airfoil", "wine_red", "wine_white", "yacht")
MODELS = {
    "default": DebiasedSGDRegressor(),
    "EM": DebiasedSGDRegressor(method="em"),
    "mean": make_pipeline(SimpleImputer(), LinearRegression()),
    "mean and mask": make_pipeline(SimpleImputer(add_indicator=True), LinearRegression()),
    "patterns": PatternRegressor(),
    "patterns, paper": PatternRegressor(rule="paper"),
}


def errors(folder: Path, informative: bool) -> None:
    """Print the test error as a share of the target's variance, over splits of 80% and 20%."""
    print_header("informative holes" if informative else "random holes", *MODELS)
    for name in TABLES:
        table = load_table(folder, name)
        schema = infer_schema(table.x)
        full, y, scores = schema.encode(table.x), table.y, []
        for seed in range(100, 103 if len(y) > 10_000 else 110):
            generator = np.random.default_rng(seed)
            # An informative hole is likelier the higher its value ranks: from 0% up to 60%.
            chance = 0.6 * table.x.apply(_ranks).to_numpy() if informative else 0.3
            holes = np.where(generator.random(full.shape) < chance, np.nan, full)
            x = design_matrix(schema, holes).numpy()
            test, train = np.split(generator.permutation(len(y)), [len(y) // 5])
            fitted = (clone(model).fit(x[train], y[train]) for model in MODELS.values())
            scores.append([np.mean((m.predict(x[test]) - y[test]) ** 2) / y.var() for m in fitted])
        print_row([name, *np.mean(scores, 0)])


def _ranks(cells: pd.Series) -> pd.Series:
    return (cells.cat.codes if cells.dtype == "category" else cells).rank(pct=True)


def coverage(folder: Path, n_draws: int = 400, n_rows: int = 10_000) -> None:
    """Print how often 95% intervals hold the truth; a table's is its own least squares."""
    print_header("rows", "coverage", "lowest of any coefficient", "refused", "without holes")
    generator = np.random.default_rng(0)
    for name in (*MASKS, "airfoil", "concrete", "wine_red", "wine_white", "housing"):
        if name in MASKS:
            full = generator.multivariate_normal(np.zeros(10), correlations(10, 0.5), 200_000)
            y = full @ generator.normal(size=10) + generator.normal(size=len(full))
        else:
            table = load_table(folder, name)
            full, y = table.x.to_numpy(float), table.y
        exact, model = LinearRegression().fit(full, y), DebiasedSGDRegressor().fit(full, y)
        truth, block = np.r_[exact.intercept_, exact.coef_], MASKS.get(name, 1)
        hits, complete_hits = [], []
        for rows in generator.integers(len(full), size=(n_draws, n_rows)):
            holes = np.repeat(generator.random((n_rows, full.shape[1] // block)) < 0.3, block, 1)
            for x, record in (
                (np.where(holes, np.nan, full[rows]), hits),
                (full[rows], complete_hits),
            ):
                with suppress(ValueError):
                    found = model.confidence_intervals(x, y[rows])
                    record.append((found.lower <= truth) & (truth <= found.upper))
        shares, refused = np.mean(hits, 0), 1 - len(hits) / n_draws
        print_row([name, shares.mean(), shares.min(), refused, np.mean(complete_hits)])


if __name__ == "__main__":
    experiments = {
        "random": partial(errors, informative=False),
        "informative": partial(errors, informative=True),
        "coverage": coverage,
    }
    parser = make_parser(__doc__)
    parser.add_argument("--experiments", nargs="+", choices=experiments, default=experiments)
    arguments = parser.parse_args()
    for experiment in arguments.experiments:
        experiments[experiment](arguments.data)
