import sys
from pathlib import Path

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
