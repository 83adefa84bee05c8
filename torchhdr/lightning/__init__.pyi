from .batches import Rows as Rows
from .calibration import SMPCalibration as SMPCalibration
from .data import TableDataModule as TableDataModule
from .debiased import DebiasedRegression as DebiasedRegression
from .imputation import SinkhornImputation as SinkhornImputation
from .newton import NewtonModel as NewtonModel
from .tree_mlp import TreeMLP as TreeMLP
