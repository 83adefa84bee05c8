"""Modules that learn without gradients."""

import torch
from torch import nn

from torchhdr.lightning.table_module import TableModule


class SteplessModule(TableModule):
    """A module that updates itself, and gives Lightning the optimizer that it expects."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.placeholder = nn.Parameter(torch.zeros(()))  # DDP needs one that is not frozen

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Give one that never steps."""
        return torch.optim.SGD([self.placeholder])

    def _count_step(self) -> None:
        """Advance ``global_step``, without which Lightning saves no checkpoint."""
        # Stepping the optimizer would count too, but a gradient scaler refuses that.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
