import os
import subprocess
import sys
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

SMALL = {"n_members": 4, "n_trees": 8, "width": 16, "learning_rate": 0.01}


def loader(x, y, shuffle=False):
    return DataLoader(TensorDataset(x, y), batch_size=50, shuffle=shuffle)


def make_trainer(max_epochs=3, checkpoints=None, callbacks=(), accelerator="cpu", **options):
    return Trainer(
        max_epochs=max_epochs,
        accelerator=accelerator,
        callbacks=[*callbacks, *([checkpoints] if checkpoints else [])],
        enable_checkpointing=checkpoints is not None,
        **{"devices": 1, "logger": False, "enable_progress_bar": False, **options},
    )


def in_two_processes(function, folder):
    """Call ``function(folder)`` in two ranks on loopback, and give what each returns."""
    module, name = function.__module__, function.__name__
    code = f"import {module} as m, {__name__} as c; c.run_rank(m.{name}, {str(folder)!r})"
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env=os.environ | address | {"LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        for process in ranks:
            process.wait(500)
    finally:
        for process in ranks:
            process.kill()
    return [torch.load(folder / rank) for rank in "01"]


def run_rank(function, folder):
    rank = os.environ["LOCAL_RANK"]
    torch.manual_seed(int(rank))
    torch.save(function(Path(folder)), Path(folder, rank))
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
