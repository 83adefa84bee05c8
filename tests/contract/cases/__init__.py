"""Every public module and estimator, in a small configuration.

To join the contract, add a file here with a list ``MODULES``, ``ESTIMATORS`` or both.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from tests.data import numeric_table

COMPLETE, Y = (torch.tensor(array).float() for array in numeric_table(120))
HOLES = torch.tensor(numeric_table(120, missing=0.1)[0]).float()


@dataclass
class ModuleCase:
    name: str
    fit: Callable[[Tensor], nn.Module]  # from ``x``, on its device, with any seed fixed
    empty: Callable[[], nn.Module]  # what a state dict is loaded into
    x: Tensor = field(default_factory=HOLES.clone)
    call: Callable[[nn.Module, Tensor], Tensor] = nn.Module.__call__  # one result for each row
    traceable: bool = False  # under torch.export and torch.compile(fullgraph=True)


@dataclass
class EstimatorCase:
    estimator: BaseEstimator
    expected_failures: dict[str, str] = field(default_factory=dict)  # check name: reason

    @property
    def name(self):
        return type(self.estimator).__name__


def collect(kind):
    files = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return [case for file in files for case in getattr(file, kind, [])]
