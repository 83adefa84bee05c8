"""From a table with holes to calibrated probabilities: SinkhornLayer, TreeMLP, then SMP."""

import numpy as np
from lightning.pytorch import Trainer, seed_everything
from sklearn.datasets import load_wine

from torchhdr import SinkhornLayer
from torchhdr.lightning import SMPCalibration, TableDataModule, TreeMLP

seed_everything(0)
x, y = load_wine(return_X_y=True, as_frame=True)
table = x.mask(np.random.random(x.shape) < 0.2).assign(cultivar=y)
data = TableDataModule(table, "cultivar", val_fraction=0.2)
options = {"devices": 1, "logger": False, "enable_checkpointing": False}

# The layer is fitted first, trees grow on its output, and then both train together.
classifier = TreeMLP(input_module=SinkhornLayer(x.shape[1]))
Trainer(max_epochs=3, **options).fit(classifier, data)

# One pass over the validation rows.
model, trainer = SMPCalibration(classifier), Trainer(max_epochs=1, **options)
trainer.fit(model, data)
trainer.test(model, data)
print(model.predict(table.head()))
