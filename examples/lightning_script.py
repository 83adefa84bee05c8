"""Train a TreeMLP with Lightning on a table with holes, test it, and reload its checkpoint."""

import tempfile

import numpy as np
from lightning.pytorch import Trainer, seed_everything
from sklearn.datasets import load_breast_cancer

from torchhdr.lightning import TableDataModule, TreeMLP

seed_everything(0)
table = load_breast_cancer(as_frame=True).frame
table = table.mask(
    (np.random.default_rng(0).random(table.shape) < 0.2) & (table.columns != "target")
)
data = TableDataModule(table, "target")

with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(max_epochs=20, default_root_dir=folder, logger=False)
    trainer.fit(TreeMLP(), data)
    model = TreeMLP.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    trainer.test(model, data)

print(model.predict(table.head(3)))
