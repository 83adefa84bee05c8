from tests.contract.cases import HOLES, EstimatorCase, ModuleCase
from torchhdr import LowRankImputer, LowRankLayer, PPCAImputer, PPCALayer

# The first two columns follow the others, so that those can serve as pivots.
RELATED = HOLES.clone()
RELATED[:, 0] += HOLES[:, 3].nan_to_num(0.0)
RELATED[:, 1] += 1e-4 * HOLES[:, 2].nan_to_num(2000.0)


def case(name, layer, traceable=False, **options):
    return ModuleCase(
        name, lambda x: layer(4, **options).fit(x), lambda: layer(1), RELATED, traceable=traceable
    )


MODULES = [
    case("LowRankLayer", LowRankLayer),
    case("LowRankLayer-mask", LowRankLayer, mask_model="bernoulli"),
    case("LowRankLayer-mnar", LowRankLayer, traceable=True, mnar_columns=[0]),
    case("PPCALayer", PPCALayer, traceable=True, mnar_columns=[0, 1]),
]
ESTIMATORS = [EstimatorCase(LowRankImputer()), EstimatorCase(PPCAImputer())]
