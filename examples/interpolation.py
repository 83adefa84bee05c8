"""Plot the risk of five forests against their depth, into the interpolating regime.

Usage: python examples/interpolation.py [PICTURE]. It needs the plot extra.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from torchhdr import InterpolatingForestRegressor

LOG_ROWS, NOISE = 10, 0.3
DEPTHS = [2, 4, 6, 8, 10, 12, 16, 24]

generator = np.random.default_rng(0)
x, x_new = generator.random((2, 2**LOG_ROWS, 4))
truth, truth_new = (np.sin(5 * a[:, 0]) + 2 * a[:, 1] * a[:, 2] for a in (x, x_new))
y = truth + NOISE * generator.normal(size=len(x))

figure = Figure(figsize=(10, 4), layout="constrained")
training_axes, new_axes = figure.subplots(1, 2, sharex=True)
errors, risks = {}, {}
for kind in ("centred", "void_free", "kerf", "median", "breiman"):
    errors[kind], risks[kind] = {}, {}
    for depth in DEPTHS:
        forest = InterpolatingForestRegressor(kind, n_estimators=50, max_depth=depth).fit(x, y)
        errors[kind][depth] = np.square(forest.predict(x) - y).mean()
        risks[kind][depth] = np.square(forest.predict(x_new) - truth_new).mean()
    training_axes.plot(DEPTHS, [*errors[kind].values()], "o-")
    new_axes.semilogy(DEPTHS, [*risks[kind].values()], "o-", label=kind)
new_axes.axhline(NOISE**2, color="black", linestyle="--", label="noise variance")
for axes, title in ((training_axes, "Training error"), (new_axes, "Excess risk on new rows")):
    axes.axvline(LOG_ROWS, color="grey", linestyle=":", label="one row for each cell")
    axes.set(title=title, xlabel="depth")
figure.legend(*new_axes.get_legend_handles_labels(), loc="outside right center")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "interpolation.png", dpi=90)
