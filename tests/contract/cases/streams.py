import torch

from tests.contract.cases import EstimatorCase, ModuleCase, Y
from torchhdr import (
    DebiasedLinear,
    DebiasedSGDRegressor,
    PatternRegressor,
    StochasticNewton,
    StochasticNewtonClassifier,
    StochasticNewtonRegressor,
)


def fit_debiased(x):
    model = DebiasedLinear(4).to(x.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model.loss(x, Y.to(x.device)).backward()
    optimizer.step()
    return model


def fit_newton(x):
    model = StochasticNewton(4, "binary").to(x.device)
    model.update(x, Y.to(x.device) > 0)
    return model


MODULES = [
    ModuleCase("DebiasedLinear", fit_debiased, DebiasedLinear, traceable=True),
    ModuleCase("StochasticNewton", fit_newton, StochasticNewton, traceable=True),
]
ESTIMATORS = [
    EstimatorCase(DebiasedSGDRegressor()),
    EstimatorCase(PatternRegressor()),
    EstimatorCase(StochasticNewtonRegressor()),
    EstimatorCase(StochasticNewtonClassifier()),
]
