"""Keeping what ``Trainer.predict`` gives, for a command line that has no other way to return it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from torchhdr.core.files import write_atomically
from torchhdr.lightning.imputation import SinkhornImputation
from torchhdr.tables.write import prediction_frame, to_csv_text


class CsvWriter(BasePredictionWriter):
    """Write ``predictions.csv`` in the run's log folder, as ``torchhdr predict`` would."""

    def __init__(self) -> None:
        super().__init__("epoch")

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse several processes, which would each write a share of the rows."""
        if trainer.world_size > 1:
            raise ValueError("Predict on one device: pass --trainer.devices 1.")

    def write_on_epoch_end(
        self, trainer: Trainer, module: LightningModule, predictions: Sequence[Any], _: Any
    ) -> None:
        """Name the columns after the target; other outputs, such as filled rows, are numbered."""
        outputs = torch.cat(list(predictions)).cpu().float().numpy()
        target = getattr(module, "target", None)
        if target is None or isinstance(module, SinkhornImputation):
            frame = pd.DataFrame(outputs)
        else:
            frame = prediction_frame(outputs, [target])
        path = Path(trainer.log_dir or ".", "predictions.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, to_csv_text(frame).encode())
        print(f"Wrote {path}")
