"""Predicting from a data frame: TreeMLP beside TabM. Neither's cost depends on its training."""

from functools import partial

from benchmarks.common import load_table, make_parser, median_times, print_header, print_row
from benchmarks.tabm_peer import TabMPeer
from torchhdr import TreeMLPClassifier, TreeMLPRegressor

N_ROWS = 2048


def main() -> None:
    """Build both for each table, then time them in turns."""
    parser = make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", default=["housing", "adult"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print_header("table", "TreeMLP, rows a second", "TabM", "ratio")
    for name in options.tables:
        x, y, task = load_table(options.data, name)
        estimator = TreeMLPRegressor if task == "regression" else TreeMLPClassifier
        models = {
            "ours": estimator(max_epochs=1, device=options.device).fit(x, y),
            "TabM": TabMPeer(task, options.device, max_epochs=1).fit(x[::10], y[::10]),
        }
        times = median_times({k: partial(m.predict, x[:N_ROWS]) for k, m in models.items()}, 15)
        ours, peer = (round(N_ROWS / times[method]) for method in models)
        print_row([name, ours, peer, round(ours / peer, 2)])


if __name__ == "__main__":
    main()
