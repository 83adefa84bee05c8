"""One job for each feature and interface. Each takes a table, and gives the call to time."""

import contextlib
import io
import operator
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import torchhdr
from torchhdr.online.minibatch import AveragedDescent

Job = Callable[[Tensor, Tensor], Callable[[], object]]  # from x, with holes, and y


def make_table(size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Give Gaussian rows of rank 3 plus noise, with 10% missing, and a target."""
    torch.manual_seed(0)
    x = torch.randn(size[0], 3) @ torch.randn(3, size[1]) + torch.randn(size)
    y = x[:, 0] + x[:, 1].sin() + torch.randn(size[0])
    return x.masked_fill(torch.rand(size) < 0.1, torch.nan), y


def _estimator(name: str, **options: Any) -> Job:
    def run(x: np.ndarray, y: np.ndarray) -> object:
        model = getattr(torchhdr, name)(**options)
        model.fit(x, y > 0 if name.endswith("Classifier") else y)
        return model.transform(x) if hasattr(model, "transform") else model.predict(x)

    return lambda x, y: partial(run, x.double().numpy(), y.double().numpy())


def _lightning(
    build: Callable[[Tensor], Any], *, labels: bool = False, complete: bool = False
) -> Job:
    def run(x: Tensor, y: Tensor) -> None:
        from torchhdr.estimators.training import train
        from torchhdr.lightning.batches import Rows, load_rows

        rows = Rows(x, (y > 0).long() if labels else y, torch.arange(len(x)))
        settings = {"max_epochs": 1, "deadline": None, "show_progress": False, "seed": 0}
        train(build(x), load_rows(rows, 256, shuffle=True), None, device=x.device, **settings)

    return lambda x, y: partial(run, x.nan_to_num() if complete else x, y)


def _command(*arguments: str, needs_model: bool = False) -> Job:
    def prepare(x: Tensor, y: Tensor) -> Callable[[], object]:
        from torchhdr.cli import main

        folder = tempfile.TemporaryDirectory()
        frame = pd.DataFrame(x.double().numpy().round(3)).add_prefix("x")
        frame.assign(y=y).to_csv(Path(folder.name, "table.csv"), index=False)
        if needs_model:
            model = torchhdr.TreeMLPRegressor(max_epochs=1).fit(frame[:3000], y[:3000])
            model.save(Path(folder.name, "model"))

        def run() -> None:
            with contextlib.chdir(folder.name), contextlib.redirect_stdout(io.StringIO()):
                with contextlib.redirect_stderr(errors := io.StringIO()):
                    status = main([*arguments, "--output=output"])
                if status:
                    raise ValueError(errors.getvalue())

        return run

    return prepare


def _read_csv(x: Tensor, y: Tensor) -> Callable[[], object]:
    folder = tempfile.TemporaryDirectory()
    frame = pd.DataFrame(x.double().numpy().round(3)).add_prefix("x")
    frame.to_csv(Path(folder.name, "table.csv"), index=False)
    return lambda: torchhdr.read_table(Path(folder.name, "table.csv"))


def _bare_epoch(x: Tensor, y: Tensor) -> None:
    """Do what TreeMLP does in its first epoch, with no Trainer."""
    ids, sample = torch.arange(len(x)), slice(200_000)
    network = torchhdr.ForestMLP.from_data(
        x[sample], y[sample], task="regression", row_id=ids[sample]
    )
    optimizer = torch.optim.AdamW(network.parameter_groups(), fused=True)
    weights = [parameter.detach() for parameter in network.parameters()]
    averages = [weight.clone() for weight in weights]
    for rows in torch.randperm(len(x)).split(256):
        optimizer.zero_grad()
        network.loss(x[rows], y[rows], row_id=rows).backward()
        optimizer.step()
        torch._foreach_lerp_(averages, weights, 0.01)
    network.score_held_out(x[sample], ids[sample])


def _fit_one_epoch(x: Tensor, y: Tensor) -> Callable[[], object]:
    return lambda: torchhdr.TreeMLPRegressor(max_epochs=1, batch_size=256).fit(x, y)


def _convert(x: Tensor, y: Tensor) -> Callable[[], object]:
    import xgboost

    forest = xgboost.XGBRegressor().fit(x[:1000].cpu().numpy(), y[:1000].cpu().numpy())
    return lambda: torchhdr.TreeNetwork.from_model(forest, x.device).predict(x)


def _pursuit(x: Tensor, y: Tensor) -> Callable[[], object]:
    """Take each row for a signal, with a tenth of its entries kept and half as many measured."""
    matrix = torch.randn(x.shape[1] // 2, x.shape[1], dtype=torch.float64)
    signals = x.double().nan_to_num() * (torch.rand(x.shape) < 0.1)
    return partial(torchhdr.sparse.basis_pursuit, matrix, signals @ matrix.T)


def _in_batches(build: Callable[[Tensor], Any], step: Callable[..., object]) -> Job:
    """Give the bare loop that a Lightning module wraps."""

    def run(x: Tensor, y: Tensor) -> None:
        module = build(x)
        for rows in torch.randperm(len(x)).split(256):
            step(module, x[rows], y[rows])

    return lambda x, y: partial(run, x, y)


def _sinkhorn_parts(x: Tensor) -> tuple[Any, torch.optim.Optimizer]:
    layer = torchhdr.SinkhornLayer(x.shape[1]).fit(x[:200_000], n_steps=0)
    return layer, torch.optim.AdamW(layer.parameter_groups())


def _sinkhorn_step(parts: tuple[Any, torch.optim.Optimizer], x: Tensor, y: Tensor) -> None:
    layer, optimizer = parts
    optimizer.zero_grad()
    layer.loss(x).backward()
    optimizer.step()


def _predict(interface: str) -> Job:
    def prepare(x: Tensor, y: Tensor) -> Callable[[], object]:
        model = torchhdr.TreeMLPRegressor(max_epochs=1, device=x.device.type)
        model.fit(x[:1000], y[:1000])
        if interface == "estimator":
            return partial(model.predict, pd.DataFrame(x.double().numpy()))
        return partial(model.network_.predict, x)

    return prepare


def _initialize(x: Tensor, y: Tensor) -> Callable[[], object]:
    import xgboost

    x = x.nan_to_num()
    forest = xgboost.XGBRegressor(max_depth=3).fit(x[:1000].numpy(), y[:1000].numpy())
    mlp = nn.Sequential(nn.Linear(x.shape[1], 800), nn.Tanh(), nn.Linear(800, 800), nn.Tanh())
    return partial(torchhdr.init_mlp_, mlp, forest, x)


def _layer(name: str, **options: Any) -> Job:
    return _plain(lambda x, y: getattr(torchhdr, name)(x.shape[1], **options).fit(x).eval()(x))


def _divergence(x: Tensor, y: Tensor) -> Tensor:
    """Compare the rows in pairs of batches of 100."""
    return torchhdr.sinkhorn_divergence(*x.view(2, -1, 100, x.shape[1]), epsilon=0.1 * x.shape[1])


def _spikes(x: Tensor, y: Tensor) -> Callable[[], object]:
    """Take each tenth row for one noisy spike, with as many coefficients as there are columns."""
    positions = torch.rand(len(x) // 10, 1)
    clean = torchhdr.sparse.fourier_coefficients(positions, positions + 1, x.shape[1] // 2)
    return partial(torchhdr.sparse.beurling_lasso, clean + 0.1 * torch.randn_like(clean))


def _plain(function: Callable[[Tensor, Tensor], object], *, complete: bool = False) -> Job:
    return lambda x, y: partial(torch.no_grad()(function), x.nan_to_num() if complete else x, y)


_TREES = {"n_estimators": 10}
JOBS: dict[str, Job] = {
    "read_table: function": _read_csv,
    "TreeNetwork: module": _convert,
    "init_mlp_: function": _initialize,
    "TreeMLP, one epoch: bare loop": lambda x, y: partial(_bare_epoch, x, y),
    "TreeMLP, one epoch: Lightning": _lightning(lambda x: torchhdr.lightning.TreeMLP("regression")),
    "TreeMLP, one epoch: estimator": _fit_one_epoch,
    "fit --time-limit 0.001: command": _command(
        "fit", "table.csv", "--target=y", "--time-limit=1e-3"
    ),
    "TreeMLP's prediction: module": _predict("module"),
    "TreeMLP's prediction: estimator": _predict("estimator"),
    "predict: command": _command("predict", "model", "table.csv", needs_model=True),
    "sinkhorn_divergence: function": _plain(_divergence, complete=True),
    "sinkhorn_impute: function": _plain(lambda x, y: torchhdr.sinkhorn_impute(x)),
    "SinkhornLayer: module": _layer("SinkhornLayer"),
    "SinkhornImputation, one epoch: bare loop": _in_batches(_sinkhorn_parts, _sinkhorn_step),
    "SinkhornImputation, one epoch: Lightning": _lightning(
        lambda x: torchhdr.lightning.SinkhornImputation()
    ),
    "SinkhornImputer: estimator": _estimator("SinkhornImputer"),
    "impute: command": _command("impute", "table.csv"),
    "RoundRobinLayer, 2 cycles: module": _layer("RoundRobinLayer", n_cycles=2),
    "LowRankLayer: module": _layer("LowRankLayer", mnar_columns=[0]),
    "LowRankImputer: estimator": _estimator("LowRankImputer", mnar_columns=[0]),
    "PPCALayer: module": _layer("PPCALayer", mnar_columns=[0]),
    "PPCAImputer: estimator": _estimator("PPCAImputer", mnar_columns=[0]),
    "SMPCalibrator: module": _plain(
        lambda x, y: torchhdr.SMPCalibrator().fit(x, y > 0)(x), complete=True
    ),
    "SMPCalibration: Lightning": _lightning(
        lambda x: torchhdr.lightning.SMPCalibration(torch.nn.Linear(x.shape[1], 2)),
        labels=True,
        complete=True,
    ),
    "smp_predict: function": _plain(lambda x, y: torchhdr.smp_predict(x, y > 0, x), complete=True),
    "SMPHead: module": _plain(lambda x, y: torchhdr.SMPHead().fit(x, y > 0)(x)),
    "SMPClassifier: estimator": _estimator("SMPClassifier"),
    "GaussianSMPHead: module": _plain(lambda x, y: torchhdr.GaussianSMPHead().fit(x, y)(x)),
    "SMPRegressor: estimator": _estimator("SMPRegressor"),
    "leverage_scores: function": _plain(lambda x, y: torchhdr.leverage_scores(x), complete=True),
    "DebiasedRegression: bare loop": _in_batches(
        lambda x: partial(AveragedDescent().step, torchhdr.DebiasedLinear(x.shape[1])),
        operator.call,
    ),
    "DebiasedRegression: Lightning": _lightning(lambda x: torchhdr.lightning.DebiasedRegression()),
    "DebiasedSGDRegressor: estimator": _estimator("DebiasedSGDRegressor"),
    "PatternRegressor: estimator": _estimator("PatternRegressor"),
    "NewtonModel: bare loop": _in_batches(
        lambda x: torchhdr.StochasticNewton(task="binary"), lambda m, x, y: m.update(x, y > 0)
    ),
    "NewtonModel: Lightning": _lightning(
        lambda x: torchhdr.lightning.NewtonModel("binary"), labels=True
    ),
    "StochasticNewtonClassifier: estimator": _estimator("StochasticNewtonClassifier"),
    "AMFClassifier, 10 trees: estimator": _estimator("AMFClassifier", **_TREES),
    "MondrianForestRegressor, 10 trees: estimator": _estimator("MondrianForestRegressor", **_TREES),
    "DeepForestClassifier, 10 trees: estimator": _estimator("DeepForestClassifier", **_TREES),
    "InterpolatingForestRegressor, 10 trees: estimator": _estimator(
        "InterpolatingForestRegressor", **_TREES
    ),
    "ProximalBoostingRegressor, 10 trees: estimator": _estimator(
        "ProximalBoostingRegressor", **_TREES
    ),
    "AdaHedge: module": _plain(lambda x, y: torchhdr.AdaHedge(x.shape[1]).update(x), complete=True),
    "basis_pursuit: function": _pursuit,
    "beurling_lasso, a signal for 10 rows: function": _spikes,
}
