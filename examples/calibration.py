"""Calibrate an overconfident network on 50 rows, and draw its reliability diagram."""

import torch
from lightning.pytorch import Trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchhdr.lightning import SMPCalibration

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels).float() + 6 * torch.randn(pixels.shape), torch.tensor(digits)
train, held_out, test = torch.randperm(len(x)).split([300, 50, len(x) - 350])

network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(network.parameters(), 0.02)
for _ in range(300):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(x[train]), y[train]).backward()
    optimizer.step()

model = SMPCalibration(network)
trainer = Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(TensorDataset(x[held_out], y[held_out]), 256))
trainer.test(model, DataLoader(TensorDataset(x[test], y[test]), 256))
model.plot_reliability().savefig("reliability.png")
