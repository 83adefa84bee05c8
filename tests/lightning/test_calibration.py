import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from tests.data import classes, mixed_frame
from tests.lightning.common import SMALL, loader, make_trainer
from torchhdr import SMPCalibrator, SMPHead
from torchhdr.lightning import SMPCalibration, TableDataModule, TreeMLP


def classifier():
    """An overconfident network with dropout and batch statistics, and rows for it."""
    network = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    network[2].weight.data *= 20
    x = torch.randn(300, 4)
    logits = network.eval()(x).detach()
    return network.train(), x, torch.distributions.Categorical(logits=logits / 5).sample(), logits


@pytest.mark.parametrize("last_layer", [None, "2"])
def test_fits_as_the_plain_module_does_and_reloads(last_layer, tmp_path, device):
    network, x, y, logits = classifier()
    state, saver = copy.deepcopy(network.state_dict()), ModelCheckpoint(tmp_path)
    model = SMPCalibration(network, last_layer=last_layer)
    trainer = make_trainer(5, saver, accelerator=device.type)
    trainer.fit(model, loader(x[:120], y[:120]))
    assert trainer.global_step == 3
    assert_close(network.state_dict(), state)
    if last_layer is None:
        expected = SMPCalibrator().fit(logits[:120], y[:120])(logits)
    else:
        expected = SMPHead().fit(x[:120], y[:120], logits[:120])(x, logits)

    scores = trainer.test(model, loader(x, y), verbose=False)[0]
    assert scores["test_log_loss_before"] == pytest.approx(cross_entropy(logits, y).item(), 1e-4)
    assert scores["test_log_loss"] == pytest.approx(cross_entropy(expected, y).item(), 1e-3)
    assert scores["test_calibration_error"] < scores["test_calibration_error_before"] / 2
    again = trainer.validate(model, loader(x, y), verbose=False)[0]
    assert list(again.values()) == list(scores.values())

    loaded = SMPCalibration.load_from_checkpoint(
        saver.best_model_path, module=classifier()[0], weights_only=True
    )
    predictions = torch.cat(make_trainer().predict(loaded, loader(x, y)))
    assert_close(predictions, expected.exp(), atol=2e-4, rtol=0)


def test_training_rows_are_never_used_when_there_are_validation_rows():
    network, x, y, logits = classifier()
    model = SMPCalibration(network)
    make_trainer().fit(model, loader(x, logits.argmax(1)), loader(x[:99], y[:99]))
    assert_close(model.predict(x), SMPCalibrator().fit(logits[:99], y[:99])(logits).exp())


def test_table_needs_validation_rows_and_keeps_the_classifiers_coding():
    frame, y = mixed_frame()
    frame["grade"] = classes(y, 3)
    inner, trainer = TreeMLP(**SMALL), make_trainer()
    trainer.fit(inner, TableDataModule(frame, "grade"))
    model = SMPCalibration(inner)
    with pytest.raises(ValueError, match="no validation rows"):
        make_trainer().fit(model, TableDataModule(frame, "grade"))
    with pytest.raises(ValueError, match="trained on some of these validation rows"):
        make_trainer().fit(model, TableDataModule(frame, "grade", val_fraction=0.1))
    new = frame[frame.wood != "ash"].iloc[:, ::-1]
    data = TableDataModule(new, "grade", val_fraction=1, test_fraction=0)
    with pytest.raises(ValueError, match="Calibrate with a new one"):
        trainer.fit(model, data)
    make_trainer().fit(model, data)
    calibrator = SMPCalibrator().fit(inner.predict(new).log(), new.grade)
    assert_close(model.predict(frame), calibrator(inner.predict(frame).log()).exp())
