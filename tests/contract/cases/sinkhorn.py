from tests.contract.cases import EstimatorCase, ModuleCase
from torchhdr import RoundRobinLayer, SinkhornImputer, SinkhornLayer

MODULES = [
    ModuleCase(
        "SinkhornLayer",
        lambda x: SinkhornLayer(4).fit(x, n_steps=3),
        lambda: SinkhornLayer(1),
        traceable=True,
    ),
    ModuleCase(
        "RoundRobinLayer",
        lambda x: RoundRobinLayer(4).fit(x, n_steps=3),
        lambda: RoundRobinLayer(4),
    ),
]
ESTIMATORS = [EstimatorCase(SinkhornImputer(n_steps=3))]
