import torch

from tests.contract.cases import COMPLETE, ModuleCase
from torchhdr.sparse import SamplingMask

MODULES = [
    ModuleCase(
        "SamplingMask",
        lambda x: SamplingMask.from_density(torch.ones_like(x[0]), 3),
        SamplingMask,
        x=COMPLETE,
        traceable=True,
    )
]
