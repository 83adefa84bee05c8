"""Time and memory of converting forests, and of predicting with the exact network."""

import json
import multiprocessing
import resource
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import xgboost
from sklearn.ensemble import RandomForestRegressor

from benchmarks.common import load_table, make_parser, median_times, print_header, print_row
from torchhdr import TreeNetwork


def grown_forest_memory(folder: Path) -> None:
    """Convert 100 fully grown trees and predict every row, in a process that does nothing else."""
    x, y, _ = load_table(folder, "housing")
    model = RandomForestRegressor(100, n_jobs=-1, random_state=0).fit(x, y)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    prediction = TreeNetwork.from_model(model).predict(x).numpy()
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    error = np.abs(prediction - model.predict(x)).max() / np.abs(prediction).max()
    print_header("nodes", "peak MB before converting", "peak MB after", "relative error")
    n_nodes = sum(tree.tree_.node_count for tree in model.estimators_)
    print_row([n_nodes, before // 1024, after // 1024, float(error)])


def main() -> None:
    """Run every comparison on housing."""
    folder = make_parser(__doc__).parse_args().data
    process = multiprocessing.get_context("spawn").Process(
        target=grown_forest_memory, args=[folder]
    )
    process.start()
    process.join()

    import hummingbird.ml

    frame, y, _ = load_table(folder, "housing")
    x = frame.to_numpy(np.float32)
    boosted = xgboost.XGBRegressor(n_estimators=500, max_depth=6).fit(x, y)
    forest = RandomForestRegressor(100, max_depth=10, n_jobs=-1, random_state=0).fit(x, y)
    light = lightgbm.LGBMRegressor(n_estimators=500, verbose=-1).fit(x, y)
    compiled = hummingbird.ml.convert(forest, "torch")
    networks = [TreeNetwork.from_model(model) for model in (boosted, forest, light)]
    jobs = [
        (
            "convert XGBoost, 500 trees of depth 6",
            lambda: TreeNetwork.from_model(boosted),
            'json.loads(save_raw("json"))',
            lambda: json.loads(boosted.get_booster().save_raw("json")),
        ),
        (
            "convert a random forest, 100 trees of depth 10",
            lambda: TreeNetwork.from_model(forest),
            "Hummingbird",
            lambda: hummingbird.ml.convert(forest, "torch"),
        ),
        (
            "convert LightGBM, 500 trees of 31 leaves",
            lambda: TreeNetwork.from_model(light),
            "dump_model()",
            light.booster_.dump_model,
        ),
    ]
    for rows in (x[:1], x):
        for network, source, peer, predict in [
            (networks[0], "XGBoost", "XGBoost", boosted.predict),
            (networks[1], "random forest", "scikit-learn", forest.predict),
            (networks[1], "random forest", "Hummingbird", compiled.predict),
        ]:
            ours, theirs = partial(network.predict, rows), partial(predict, rows)
            jobs.append((f"predict {len(rows):,} rows, {source}", ours, peer, theirs))

    print_header("job", "torchhdr, ms", "peer", "peer, ms", "peer / torchhdr")
    for job, ours, peer, theirs in jobs:
        times = median_times({"ours": ours, "peer": theirs}, 9, 30 if " 1 rows" in job else 1)
        ms = {name: 1000 * seconds for name, seconds in times.items()}
        print_row([job, ms["ours"], peer, ms["peer"], round(ms["peer"] / ms["ours"], 2)])


if __name__ == "__main__":
    main()
