"""A Sinkhorn layer inside a larger LightningModule, learning as BatchNorm does.

The layer needs no fitting: it gathers its moments and its bank from the training batches.
"""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from torchhdr import SinkhornLayer
from torchhdr.impute.masks import mcar


class Classifier(LightningModule):
    """Impute, normalize, classify."""

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.impute = SinkhornLayer(n_features, append_mask=True, bank_size=512)
        width = self.impute.out_features
        self.head = nn.Sequential(
            nn.BatchNorm1d(width), nn.Linear(width, 64), nn.SiLU(), nn.Linear(64, 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.impute(x))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y) + self.impute.loss(x)

    def test_step(self, batch: list[Tensor]) -> None:
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [*self.impute.parameter_groups(0.02), {"params": self.head.parameters()}]
        return torch.optim.AdamW(groups, lr=3e-3)


seed_everything(0)
x, y = map(torch.tensor, load_breast_cancer(return_X_y=True))
x = x.float().masked_fill(mcar(x, 0.3), torch.nan)
train, test = random_split(TensorDataset(x, y), [0.8, 0.2])

model = Classifier(x.shape[1])
trainer = Trainer(max_epochs=10, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True))
trainer.test(model, DataLoader(test, batch_size=256))
