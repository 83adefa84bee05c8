"""Every kind of file that torchhdr writes: how to make a small one, and how to question it.

``python -m tests.saved.kinds`` writes the kinds that have no file yet, with their answers.
It never replaces one: later releases must go on loading these very bytes.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from sklearn.base import clone, is_classifier
from torch import nn
from xgboost import XGBRegressor

import torchhdr
from tests.contract.cases import collect
from tests.data import classes, mixed_frame
from tests.lightning.common import make_trainer
from torchhdr import lightning

FOLDER = Path(__file__).parent / "files"
FRAME, Y = mixed_frame(80)
LABELS = np.array(["low", "middle", "top"])[classes(Y, 3)]
SMALL = {"n_members": 2, "n_trees": 4, "width": 8}


class Kind(NamedTuple):
    name: str
    write: Callable[[Path], None]
    ask: Callable[[Path, pd.DataFrame], list]  # loads the file, and gives its answers on rows
    rows: pd.DataFrame = FRAME[:12]

    @property
    def path(self):
        return FOLDER / re.sub(r"[ ,]+", "-", self.name)

    @property
    def record(self):
        return self.path.with_name(f"{self.path.name}.json")


def ask_estimator(path, rows):
    model = torchhdr.load(path)
    if hasattr(model, "transform"):
        return [model.schema_.encode(model.transform(rows))]
    methods = ("predict_proba",) if is_classifier(model) else ("predict", "predict_interval")
    return [getattr(model, method)(rows) for method in methods if hasattr(model, method)]


def estimator(model, variety="", rows=FRAME, **fit_options):
    def write(path):
        fitted = clone(model).fit(rows, LABELS if is_classifier(model) else Y, **fit_options)
        fitted.save(path)

    return Kind(f"{type(model).__name__}{variety}.safetensors", write, ask_estimator)


def write_with_forest(path):
    frame = FRAME.astype({"wood": "category"})
    forest = XGBRegressor(n_estimators=4, max_depth=3, enable_categorical=True)
    model = torchhdr.TreeMLPRegressor(forest=forest.fit(frame[:60], Y[:60]), max_epochs=9, **SMALL)
    model.fit(frame[:60], Y[:60], eval_set=(frame[60:], Y[60:])).save(path)


def state_dict(case):
    def write(path):
        state = case.fit(case.x).state_dict()
        safetensors.torch.save_file({k: t.contiguous().clone() for k, t in state.items()}, path)

    def ask(path, rows):
        module = case.empty().eval()
        module.load_state_dict(safetensors.torch.load_file(path))
        return [case.call(module, torch.tensor(rows.to_numpy(np.float32))).detach()]

    return Kind(
        f"{case.name}.state", write, ask, pd.DataFrame(case.x[:6].numpy()).rename(columns=str)
    )


def checkpoint(name, build, y=None, parts=dict):
    def write(path):
        table = FRAME if y is None else FRAME.assign(y=y)
        data = lightning.TableDataModule(
            table, None if y is None else "y", val_fraction=0.3, test_fraction=0
        )
        trainer = make_trainer(2)
        trainer.fit(build(**parts()), data)
        trainer.save_checkpoint(path)

    def ask(path, rows):
        cls = getattr(build, "func", build)
        module = cls.load_from_checkpoint(path, "cpu", weights_only=True, **parts()).eval()
        return [module(module.encode(rows)).detach()]

    return Kind(f"{name}.ckpt", write, ask)


def classifier():
    layer = torchhdr.PPCALayer(3).fit(torch.randn(9, 3))
    return {"module": nn.Sequential(layer, nn.Linear(3, 3))}


KINDS = [
    *(estimator(case.estimator) for case in collect("ESTIMATORS")),
    estimator(torchhdr.TreeMLPRegressor(recipe="dense", width=16, max_epochs=2), " dense"),
    estimator(torchhdr.DebiasedSGDRegressor(method="em", degree=2), " em"),
    estimator(torchhdr.LowRankImputer(mnar_columns=["trunk size"]), " mnar"),
    Kind("TreeMLPRegressor forest.safetensors", write_with_forest, ask_estimator),
    *map(state_dict, collect("MODULES")),
    checkpoint("TreeMLP", partial(lightning.TreeMLP, **SMALL), LABELS),
    checkpoint("SinkhornImputation", lightning.SinkhornImputation),
    checkpoint("SMPCalibration", lightning.SMPCalibration, LABELS, classifier),
    checkpoint("DebiasedRegression", lightning.DebiasedRegression, Y),
    checkpoint("NewtonModel", lightning.NewtonModel, LABELS),
]

if __name__ == "__main__":
    for kind in (kind for kind in KINDS if not kind.record.exists()):
        torch.manual_seed(0)
        kind.write(kind.path)
        answers = [answer.tolist() for answer in kind.ask(kind.path, kind.rows)]
        record = {"rows": kind.rows.to_dict("list"), "answers": answers}
        kind.record.write_text(json.dumps(record) + "\n")
