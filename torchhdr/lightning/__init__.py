"""LightningModules, and a DataModule for tables."""

from torchhdr.lightning.batches import Rows
from torchhdr.lightning.data import TableDataModule
from torchhdr.lightning.imputation import SinkhornImputation
from torchhdr.lightning.tree_mlp import TreeMLP

__all__ = ["Rows", "SinkhornImputation", "TableDataModule", "TreeMLP"]
