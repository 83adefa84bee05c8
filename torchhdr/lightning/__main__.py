"""``python -m torchhdr.lightning fit --config configs/NAME.yaml``."""

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import ArgsType, LightningCLI

from torchhdr.lightning import TableDataModule
from torchhdr.lightning.writer import CsvWriter


def main(arguments: ArgsType = None) -> LightningCLI:
    """Run LightningCLI on a table, with any LightningModule."""
    return LightningCLI(
        LightningModule,
        TableDataModule,
        subclass_mode_model=True,
        auto_configure_optimizers=False,
        trainer_defaults={"callbacks": [CsvWriter()]},
        args=arguments,
    )


if __name__ == "__main__":
    main()
