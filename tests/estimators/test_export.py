import json

import numpy as np
import onnxruntime
import pytest
import torch
import xgboost as xgb

from tests.data import as_categories, classes, mixed_frame, numeric_table
from torchhdr import (
    SinkhornImputer,
    SinkhornLayer,
    SMPClassifier,
    TreeMLPClassifier,
    TreeMLPRegressor,
    export_onnx,
)

pytestmark = pytest.mark.slow

FRAME, Y = mixed_frame(600)
# So brief a training leaves the network timid, and calibration something to do.
BRIEF = {"n_members": 2, "n_trees": 6, "width": 16, "max_epochs": 3, "learning_rate": 3e-3}


def assert_agrees(model, x, expected, folder):
    export_onnx(model, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for n_rows in (1, 2, 7, len(x)):
        (output,) = session.run(["output"], {"x": np.float32(x[:n_rows])})
        np.testing.assert_allclose(
            output.reshape(expected[:n_rows].shape), expected[:n_rows], 0, 1e-3
        )
    return session


@pytest.mark.parametrize("n_classes", [2, 3])
def test_calibrated_classifier(n_classes, tmp_path, capfd):
    model = TreeMLPClassifier(**BRIEF).fit(FRAME, classes(Y, n_classes))
    assert model.calibrator_ is not None
    x = model.schema_.encode(FRAME)
    session = assert_agrees(model, x, model.predict_proba(FRAME), tmp_path)
    description = json.loads(session.get_modelmeta().custom_metadata_map["torchhdr"])
    assert description["schema"]["columns"][1]["levels"][0] == "ash"
    assert capfd.readouterr() == ("", "")


def test_regressor_far_from_zero(tmp_path):
    model = TreeMLPRegressor(**BRIEF).fit(FRAME, 1e9 + Y)
    assert_agrees(model, model.schema_.encode(FRAME), model.predict(FRAME), tmp_path)


def test_regressor_mixed_with_its_forest(tmp_path):
    frame = as_categories(FRAME)
    forest = xgb.XGBRegressor(n_estimators=9, max_depth=3, enable_categorical=True)
    model = TreeMLPRegressor(forest=forest.fit(frame[:400], Y[:400]), **BRIEF)
    model.fit(frame[:400], Y[:400], eval_set=(frame[400:], Y[400:]))
    assert model.network_.floor.share > 0
    assert_agrees(model, model.schema_.encode(frame), model.predict(frame), tmp_path)


def test_sinkhorn_layer(tmp_path):
    x = torch.tensor(numeric_table(missing=0.3)[0]).float()
    layer = SinkhornLayer(4, append_mask=True).fit(x, n_steps=5)
    assert_agrees(layer, x.numpy(), layer.eval()(x).detach().numpy(), tmp_path)


def test_sinkhorn_imputer_with_categories(tmp_path):
    imputer = SinkhornImputer(n_steps=5).set_output(transform="pandas").fit(FRAME)
    expected = imputer.schema_.encode(imputer.transform(FRAME))
    assert_agrees(imputer, imputer.schema_.encode(FRAME), expected, tmp_path)


def test_other_estimators_are_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match="SMPClassifier cannot be exported"):
        export_onnx(SMPClassifier().fit(FRAME, Y > 2), tmp_path / "model.onnx")
