from xgboost import XGBRegressor

from tests.contract.cases import EstimatorCase, ModuleCase, Y
from torchhdr import ForestMLP, TreeMLPClassifier, TreeMLPRegressor, TreeNetwork
from torchhdr.lightning import TreeMLP

SIZES = {"n_members": 2, "n_trees": 6, "width": 16}
TRAINING = {"learning_rate": 0.02, "max_epochs": 8}
FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows fall in other batches.",
    "check_methods_subset_invariance": "float32 sums may depend on the batch's size.",
    "check_methods_sample_order_invariance": "They may also depend on a row's place in it.",
}


def convert(x):
    forest = XGBRegressor(n_estimators=4, max_depth=3).fit(x.cpu().numpy(), Y.numpy())
    return TreeNetwork.from_model(forest, device=x.device)


def grow(x):
    return ForestMLP.from_data(x, Y.to(x), task="regression", **SIZES)


def wrap(x):
    module = TreeMLP("regression")
    module.network = grow(x)
    return module


MODULES = [
    ModuleCase("TreeMLP", wrap, TreeMLP, traceable=True),
    ModuleCase("TreeNetwork", convert, TreeNetwork, traceable=True),
    ModuleCase("soft TreeNetwork", lambda x: convert(x).soften(x), TreeNetwork, traceable=True),
    ModuleCase("ForestMLP", grow, ForestMLP, traceable=True),
]
ESTIMATORS = [
    EstimatorCase(cls(**SIZES, **TRAINING), FAILURES)
    for cls in (TreeMLPRegressor, TreeMLPClassifier)
]
