from . import lightning as lightning
from . import metrics as metrics
from .estimators.imputer import SinkhornImputer as SinkhornImputer
from .estimators.saving import load as load
from .estimators.tree_mlp import TreeMLPClassifier as TreeMLPClassifier
from .estimators.tree_mlp import TreeMLPRegressor as TreeMLPRegressor
from .impute.direct import sinkhorn_impute as sinkhorn_impute
from .impute.layer import SinkhornLayer as SinkhornLayer
from .impute.round_robin import RoundRobinLayer as RoundRobinLayer
from .tables.read import read_table as read_table
from .transport.divergence import sinkhorn_divergence as sinkhorn_divergence
from .trees.forest_mlp import ForestMLP as ForestMLP
from .trees.init import init_mlp_ as init_mlp_
from .trees.network import TreeNetwork as TreeNetwork

__version__: str
