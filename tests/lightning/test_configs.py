import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.data import mixed_frame
from torchhdr.lightning import SinkhornImputation, TreeMLP
from torchhdr.lightning.__main__ import main

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("name", ["tree_mlp", "dense"])
def test_config_trains_and_its_checkpoint_tests_and_reloads(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torchhdr"])
    frame, y = mixed_frame()
    frame.assign(y=y).to_csv("table.csv", index=False)
    options = [f"--config={CONFIGS / name}.yaml", "--data.table=table.csv", "--data.target=y"]
    options += ["--model.width=32", "--trainer.max_epochs=2", "--trainer.accelerator=cpu"]
    fitted = main(["fit", *options])
    checkpoint = fitted.trainer.checkpoint_callback.best_model_path
    tested = main(["test", *options, f"--ckpt_path={checkpoint}"])
    assert tested.trainer.callback_metrics["test_rmse"] > 0
    predicted = main(["predict", *options, f"--ckpt_path={checkpoint}"])
    written = pd.read_csv(Path(predicted.trainer.log_dir, "predictions.csv"))
    assert written.y.tolist() == pytest.approx(fitted.model.predict(frame).tolist(), abs=1e-4)
    for model in (tested.model, TreeMLP.load_from_checkpoint(checkpoint, weights_only=True)):
        assert model.predict(frame).equal(fitted.model.predict(frame))


def test_sinkhorn_config_trains_and_reloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torchhdr"])
    mixed_frame()[0].to_csv("table.csv", index=False)
    options = ["--data.table=table.csv", "--trainer.max_steps=10", "--trainer.accelerator=cpu"]
    fitted = main(["fit", f"--config={CONFIGS}/sinkhorn.yaml", *options])
    checkpoint = fitted.trainer.checkpoint_callback.best_model_path
    model = SinkhornImputation.load_from_checkpoint(checkpoint, weights_only=True)
    x = model.encode(mixed_frame(seed=1)[0])
    assert x.isnan().any()
    assert model(x).equal(fitted.model(x))


def test_calibration_config_calibrates_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["torchhdr"])
    frame, y = mixed_frame()
    frame.assign(y=y > 2).to_csv("table.csv", index=False)
    options = ["--data.table=table.csv", "--data.target=y", "--trainer.accelerator=cpu"]
    brief = ["--data.val_fraction=0.1", "--model.width=16", "--trainer.max_epochs=1"]
    trained = main(["fit", f"--config={CONFIGS}/tree_mlp.yaml", *options, *brief])
    options.insert(0, f"--config={CONFIGS}/calibration.yaml")
    weights = trained.trainer.checkpoint_callback.best_model_path
    saver = main(["fit", *options, f"--model.weights={weights}"]).trainer.checkpoint_callback
    tested = main(["test", *options, f"--ckpt_path={saver.best_model_path}"])
    assert tested.model.module.predict(frame).equal(trained.model.predict(frame))
    scores = tested.trainer.callback_metrics
    assert scores["test_log_loss"] < scores["test_log_loss_before"]
