"""Writing models as ONNX."""

import copy
import json
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from torchhdr.core.files import StrPath, check_destination, write_atomically
from torchhdr.core.logs import quietly
from torchhdr.estimators.saving import SavedEstimator


def export_onnx(model: Any, path: StrPath, example: Tensor | None = None) -> None:
    """Write a fitted model as one ONNX file, for any number of rows. It needs the extra ``onnx``.

    The input ``x`` is ``(n_rows, n_features)`` in float32, with NaN for missing and codes for
    categories. For an estimator, that is what ``schema_.encode(table)`` gives, and the metadata
    key ``torchhdr`` holds the columns, levels and classes as JSON.

    Args:
        model: A TreeMLP estimator, whose ``output`` is values or calibrated probabilities; a
            SinkhornImputer, whose ``output`` is the filled ``x``; or a module.
        path: The file to write.
        example: Some input rows, for a module that has no ``n_features``.
    """
    check_destination(path)
    module, description = model, None
    if isinstance(model, SavedEstimator):
        check_is_fitted(model)
        module, description = model._as_module(), model._describe({})
        example = torch.zeros(1, len(model.schema_.features))
    elif not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torchhdr estimator or a module; got {type(model).__name__}.")
    if example is None:
        if not getattr(module, "n_features", 0):
            raise ValueError("Give an example of the module's input.")
        example = torch.zeros(1, module.n_features)
    # Tracing would take a batch of one row for a fixed size.
    rows = example[:1].cpu().repeat_interleave(3, 0).contiguous()
    with quietly("torch.onnx", "onnx_ir", "onnxscript"):
        program = torch.onnx.export(
            copy.deepcopy(module).cpu().eval(),
            (rows,),
            input_names=["x"],
            output_names=["output"],
            dynamic_shapes=[{0: "n_rows"}],
            verbose=False,
        )
    assert program is not None
    if description is not None:
        program.model.metadata_props["torchhdr"] = json.dumps(description)
    write_atomically(path, program.model_proto.SerializeToString())
