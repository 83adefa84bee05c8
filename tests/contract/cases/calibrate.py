from tests.contract.cases import COMPLETE, EstimatorCase, ModuleCase, Y
from torchhdr import GaussianSMPHead, SMPCalibrator, SMPClassifier, SMPHead, SMPRegressor

MODULES = [
    ModuleCase(
        f"SMPCalibrator, {n} classes",
        lambda x: SMPCalibrator().fit(x, Y > 0),
        SMPCalibrator,
        x=COMPLETE[:, [0, 3, 1][:n]],
        traceable=True,
    )
    for n in (2, 3)
] + [
    ModuleCase("SMPHead", lambda x: SMPHead().fit(x, Y > 0), SMPHead),
    ModuleCase("quadratic SMPHead", lambda x: SMPHead(exact=False).fit(x, Y > 0), SMPHead),
    ModuleCase(
        "GaussianSMPHead",
        lambda x: GaussianSMPHead().fit(x, Y),
        GaussianSMPHead,
        call=lambda head, x: head.interval(x)[1] + head(x).stddev,
    ),
]
ESTIMATORS = [EstimatorCase(SMPClassifier()), EstimatorCase(SMPRegressor())]
