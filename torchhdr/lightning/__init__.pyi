from .batches import Rows as Rows
from .data import TableDataModule as TableDataModule
from .imputation import SinkhornImputation as SinkhornImputation
from .tree_mlp import TreeMLP as TreeMLP
