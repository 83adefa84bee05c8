"""Plot excess risk against rows, for debiased SGD and for mean imputation, with 30% missing.

Usage: python examples/excess_risk.py [PICTURE]. It needs the plot extra.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression

from torchhdr import DebiasedSGDRegressor

generator = np.random.default_rng(0)
covariance = 0.5 ** abs(np.subtract.outer(range(10), range(10)))
truth = generator.normal(size=10)
sizes = 300 * 2 ** np.arange(11)
x = generator.multivariate_normal(np.zeros(10), covariance, sizes[-1])
y = x @ truth + generator.normal(size=len(x))
x[generator.random(x.shape) < 0.3] = np.nan

debiased = DebiasedSGDRegressor()
risks = {"debiased SGD": [], "mean imputation, then least squares": []}
for start, stop in zip([0, *sizes[:-1]], sizes, strict=True):
    debiased.partial_fit(x[start:stop], y[start:stop])
    imputed = LinearRegression().fit(SimpleImputer().fit_transform(x[:stop]), y[:stop])
    for curve, model in zip(risks.values(), (debiased, imputed), strict=True):
        error = model.coef_ - truth
        curve.append(error @ covariance @ error / 2)

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "rows", "ylabel": "excess risk"})
for name, curve in risks.items():
    axes.loglog(sizes, curve, "o-", label=name)
axes.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "excess_risk.png", dpi=90)
