"""Estimators and Lightning modules on a simulated GPU."""

import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from xgboost import XGBRegressor

import torchhdr
from tests.contract.cases import HOLES, Y, collect
from tests.contract.test_modules import assert_near
from tests.data import classes, mixed_frame
from tests.lightning.common import make_trainer
from torchhdr import lightning
from torchhdr.lightning.graphs import WholeSteps
from torchhdr.trees.dense_mlp import DenseMLP

FRAME, TARGET = mixed_frame(120)
CODED = torch.cat([HOLES, (Y[:, None] > 0) + 2.0 * (HOLES[:, :1] > 0)], 1)
SIZES = {"n_members": 2, "n_trees": 4, "width": 8}
SHORT = {"max_epochs": 2, "dropout": 0.0}
FOREST = XGBRegressor(n_estimators=4, max_depth=2).fit(HOLES[:80], Y[:80])
ESTIMATORS = {case.name: case.estimator for case in collect("ESTIMATORS")} | {
    "TreeMLPRegressor": torchhdr.TreeMLPRegressor(**SIZES, **SHORT),
    "TreeMLPClassifier": torchhdr.TreeMLPClassifier(**SIZES, **SHORT),
    "dense": torchhdr.TreeMLPClassifier(recipe="dense", width=16, max_epochs=2),
    "SMPClassifier": torchhdr.SMPClassifier(1.0, exact=False),
    "PPCAImputer": torchhdr.PPCAImputer(rank=1),
    "polynomial": torchhdr.DebiasedSGDRegressor(degree=2, method="em"),
}


def fit(estimator):
    y = classes(TARGET, 3) if is_classifier(estimator) else TARGET
    return clone(estimator).fit(FRAME, y)


def answer(estimator):
    methods = ("predict_interval", "predict_proba", "predict", "transform")
    result = next(getattr(estimator, m) for m in methods if hasattr(estimator, m))(FRAME)
    return np.delete(result, 1, 1).astype(float) if result.dtype == object else result


@pytest.fixture(scope="module", params=ESTIMATORS)
def estimator(request):
    return ESTIMATORS[request.param]


@pytest.fixture(scope="module")
def expected(estimator):
    on_cpu = {"device": "cpu"} if "device" in estimator.get_params() else {}
    return answer(fit(clone(estimator).set_params(**on_cpu)))


def test_estimator_gives_the_answer_of_the_cpu(estimator, expected, gpu, monkeypatch, tmp_path):
    for name, module in list(sys.modules.items()):
        if name.startswith("torchhdr.estimators.") and hasattr(module, "resolve_device"):
            monkeypatch.setattr(module, "resolve_device", lambda _: gpu)
    for default in ("cpu", gpu) if "device" in estimator.get_params() else (gpu,):
        with torch.device(default):
            fitted = fit(estimator)
            fitted.save(tmp_path / "model")
            for model in (fitted, torchhdr.load(tmp_path / "model")):
                np.testing.assert_allclose(answer(model), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("cls", [torchhdr.AMFClassifier, torchhdr.StochasticNewtonClassifier])
def test_a_stream_may_come_as_tensors_on_the_gpu(cls, gpu):
    x, y, model = HOLES.to(gpu), (Y > 0).long().to(gpu), cls()
    for rows in (slice(60), slice(60, None)):
        model.partial_fit(x[rows], y[rows], classes=torch.arange(3, device=gpu))
    assert model.classes_.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(model.predict_proba(x), model.predict_proba(HOLES))


def tree_mlp(**options):
    return lightning.TreeMLP(**SIZES, dropout=0.0, **options)


MODULES = {
    "TreeMLP": (tree_mlp, Y > 0),
    "TreeMLP with a floor": (lambda: tree_mlp(forest=FOREST), Y),
    "DebiasedRegression": (lightning.DebiasedRegression, Y),
    "NewtonModel": (lightning.NewtonModel, Y > 0),
    "SinkhornImputation": (lightning.SinkhornImputation, Y),
    "SMPCalibration": (lambda: lightning.SMPCalibration(Classifier()), Y > 0),
    "SMPCalibration's head": (
        lambda: lightning.SMPCalibration(Classifier(), last_layer="last", penalty=1.0),
        Y > 0,
    ),
}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 2)
        self.last.load_state_dict({"weight": HOLES[:2].isfinite().cumsum(0) / 4, "bias": Y[:2]})

    def forward(self, x):
        return self.last(x.nan_to_num().sin())


def run(name, device):
    make, y = MODULES[name]
    table = pd.DataFrame(HOLES.numpy()).rename(columns=str).assign(y=y.numpy())
    data, module = lightning.TableDataModule(table, "y", val_fraction=0.3), make()
    trainer = make_trainer(1, accelerator=device.type, enable_model_summary=False)
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]
    return torch.cat([*trainer.predict(module, data.test_dataloader()), module.predict(HOLES)])


@pytest.fixture(scope="module", params=MODULES)
def trained(request):
    torch.manual_seed(0)
    return request.param, run(request.param, torch.device("cpu"))


def test_lightning_module_gives_the_answer_of_the_cpu(trained, place):
    assert_near(run(trained[0], place), trained[1], 1e-2)


class HostWork(TorchDispatchMode):
    """Lists the operations that a CUDA graph cannot hold."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        waits = torch.Tag.data_dependent_output in op.tags
        if "index." in str(op) or "index_put" in str(op):
            waits = any(i is not None and i.dtype == torch.bool for i in args[1])
        else:
            waits |= torch.Tag.dynamic_output_shape in op.tags
        if waits or any(t.is_cpu for t in tensors):
            self.found.append(op)
        return result


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("recipe", ["ensemble", "dense"])
def test_a_training_step_stays_on_the_gpu(recipe, task, gpu):
    y = {"regression": Y, "binary": Y > 0, "multiclass": CODED[:, 4].long()}[task]
    x, ids, weight = CODED.to(gpu), torch.arange(len(Y), device=gpu), Y.abs()
    cls, sizes = (torchhdr.ForestMLP, SIZES) if recipe == "ensemble" else (DenseMLP, {"width": 16})
    network = cls.from_data(x, y, task=task, categorical=[4], row_id=ids, weight=weight, **sizes)
    y, weight = y.to(gpu), weight.to(gpu)  # for building, they could be anywhere
    optimizer = torch.optim.AdamW(network.parameter_groups(), fused=True)
    steps = WholeSteps(partial(network.loss, row_id=ids, weight=weight), optimizer, replay=False)
    steps.take(x, y)  # as before a capture
    with HostWork() as work:
        steps.take(x, y)
    assert work.found == []
    with work:
        float(x[x > 0].sum() * Y[0])
    assert len(work.found) == 4
