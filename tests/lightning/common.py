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
