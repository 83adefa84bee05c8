from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.accelerator import DEVICE, simulated_gpu


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        """Take any device."""


@pytest.fixture(params=["simulated", *["cuda"] * torch.cuda.is_available()])
def gpu(request, monkeypatch):
    """A simulated GPU, and any real one. A Trainer takes it as ``accelerator=gpu.type``."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
        return
    start = Trainer.__init__

    def start_trainer(self, **options):
        if options.get("accelerator") == DEVICE.type:
            options |= {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(DEVICE)}
        start(self, **options)

    monkeypatch.setattr(Trainer, "__init__", start_trainer)
    with simulated_gpu() as device:
        yield device


@pytest.fixture(params=["data on GPU", "default on GPU"])
def place(request, gpu):
    """Where the data goes, under either default device."""
    with gpu if "default" in request.param else nullcontext():
        yield gpu if "data" in request.param else torch.device("cpu")
