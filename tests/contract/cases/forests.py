import torch

import torchhdr
from tests.contract.cases import COMPLETE, EstimatorCase, ModuleCase, Y
from tests.forests.models import two_levels
from torchhdr import TreeNetwork
from torchhdr.online.experts import AdaHedge, DecreasingHedge
from torchhdr.online.experts_growing import (
    FreshMarkovHedge,
    GrowingHedge,
    GrowingMarkovHedge,
    GrowingSleepingMarkovHedge,
)
from torchhdr.online.experts_mixture import ExpertMixture

REPEATS = "check_sample_weight_equivalence_on_dense_data"
RULES = (DecreasingHedge, AdaHedge, GrowingHedge, FreshMarkovHedge)
RULES += (GrowingMarkovHedge, GrowingSleepingMarkovHedge)
SCORES = (COMPLETE - COMPLETE.mean(0)) / COMPLETE.std(0)


def cascade(x):
    return TreeNetwork.from_model(two_levels(x.cpu().double().numpy(), Y.numpy()), x.device)


def kerf(x):
    model = torchhdr.InterpolatingForestRegressor("kerf", n_estimators=4).fit(x, Y)
    return TreeNetwork.from_model(model, x.device)


def rule_case(cls):
    def play(x):
        rule = cls(4).to(x.device)
        rule.update(x.sigmoid())
        return rule

    return ModuleCase(cls.__name__, play, cls, SCORES, traceable=True)


def mixture():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return ExpertMixture([torch.nn.Linear(4, 2) for _ in range(3)])


def mix(x):
    module = mixture().to(x.device)
    module.update(x, Y > 0)
    return module


MODULES = [
    ModuleCase("cascade", cascade, TreeNetwork, traceable=True),
    ModuleCase("soft cascade", lambda x: cascade(x).soften(x), TreeNetwork, traceable=True),
    ModuleCase("ratio", kerf, TreeNetwork, call=TreeNetwork.predict),
    *map(rule_case, RULES),
    ModuleCase("ExpertMixture", mix, mixture, SCORES, traceable=True),
]
ESTIMATORS = [
    EstimatorCase(torchhdr.AMFClassifier(n_estimators=3)),
    EstimatorCase(torchhdr.AMFRegressor(n_estimators=3)),
    *(
        EstimatorCase(cls(n_estimators=4), {REPEATS: reason})
        for cls, reason in {
            torchhdr.MondrianForestClassifier: "A repeat stays when its row is left out.",
            torchhdr.MondrianForestRegressor: "A repeat stays when its row is left out.",
            torchhdr.InterpolatingForestRegressor: "Medians count rows, not weights.",
        }.items()
    ),
    *(
        EstimatorCase(cls(n_estimators=3, max_levels=2), {REPEATS: "The bootstraps differ."})
        for cls in (torchhdr.DeepForestClassifier, torchhdr.DeepForestRegressor)
    ),
    *(
        EstimatorCase(cls(n_estimators=5, learning_rate=0.5), {REPEATS: "Leaves count rows."})
        for cls in (torchhdr.ProximalBoostingClassifier, torchhdr.ProximalBoostingRegressor)
    ),
]
