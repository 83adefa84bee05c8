"""The public functions, and what layers do besides ``forward``, on a simulated GPU."""

import ast
from functools import partial
from pathlib import Path

import pytest
import torch
from sklearn.ensemble import GradientBoostingRegressor
from torch import nn

import torchhdr
from tests.contract.cases import COMPLETE, HOLES, Y
from tests.contract.cases.low_rank import RELATED
from tests.contract.test_modules import assert_near
from torchhdr import metrics, sparse
from torchhdr.impute import masks

SCORES = (COMPLETE - COMPLETE.mean(0)) / COMPLETE.std(0)
CODED = torch.cat([HOLES, (HOLES[:, :1] > 0) + HOLES[:, 3:] * 0], 1)
FOREST = GradientBoostingRegressor(n_estimators=6, max_depth=2, random_state=0).fit(SCORES, Y)


def seeded():
    return torch.Generator().manual_seed(0)


def differentiated(function):
    def run(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return run


def divergence(x, **options):
    return torchhdr.sinkhorn_divergence(x[:20], x[20:50], epsilon=1.0, **options)


def initialized(x):
    mlp = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()).to(x.device)
    return torchhdr.init_mlp_(mlp, FOREST, x)(x)[:, :12]


def pruned(x):
    return sparse.prune_trees(torchhdr.TreeNetwork.from_model(FOREST, x.device), x[:3])(x)


def draws_and_learns(make, x):
    layer = make(x.shape[1]).fit(x, n_steps=1)
    layer.loss(x, generator=seeded()).backward()
    return layer.draw(x, generator=seeded())


def tracks(make, x):
    layer = make(4).to(x.device)
    return torch.cat([layer(batch) for batch in x.split(60)])


def scored(x):
    kinds = metrics.ImputationMAE, metrics.ImputationRMSE, metrics.ImputationWasserstein
    return torch.stack([kind().to(x.device)(x, x.flip(0), x > 0) for kind in kinds])


def spikes(x):
    y = sparse.fourier_coefficients(x[:2, 0].sigmoid(), x[:2, 2].sign(), 6)
    return sparse.beurling_lasso(y, penalty=0.5).solution.positions


def sampled(x):
    density = sparse.sampling_density(
        torch.linalg.qr(x[:4]).Q, levels=(x[0] > 0).long(), sparsity=[1, 2]
    )
    return sparse.SamplingMask.from_density(density, 3, replacement=True)(x)


def pursued(x):
    operator = (lambda z: z @ x[:3].T, lambda y: y @ x[:3])
    return sparse.l1_synthesis(operator, sparse.haar_basis((4,)), x[:3, 0], tolerance=1e-3).solution


impute = partial(torchhdr.sinkhorn_impute, n_steps=2)
MASKS = masks.mcar, masks.mar, masks.mnar_logistic, masks.mnar_self_masking, masks.mnar_quantile
LAYERS = {
    "Sinkhorn": torchhdr.SinkhornLayer,
    "low rank": partial(torchhdr.LowRankLayer, penalty=1.0),
    "PPCA": partial(torchhdr.PPCALayer, rank=1),
}
paper_ppca = partial(torchhdr.PPCALayer, rank=1, mnar_columns=[0, 1], variant="paper")
JOBS = {
    "impute": (CODED, partial(impute, categorical=[4], integer=[3])),
    "impute as the paper does": (HOLES, partial(impute, variant="paper")),
    "divergence": (SCORES, differentiated(divergence)),
    "weighted divergence": (
        SCORES,
        lambda x: divergence(x, x_weights=x[:20, 0].abs(), scaling=0.5)[None],
    ),
    "smp_predict": (SCORES, lambda x: torchhdr.smp_predict(x, Y.to(x) > 0, x[:5]).solution),
    "leverage": (SCORES, differentiated(torchhdr.leverage_scores)),
    "minimax_risk": (SCORES, lambda x: torchhdr.minimax_risk(x, 20, n_draws=3)[None]),
    "init_mlp_": (SCORES, initialized),
    "masks": (COMPLETE, lambda x: torch.cat([mask(x, 0.3) for mask in MASKS]).float()),
    "metrics": (SCORES, scored),
    **{f"{n} draws": (CODED, partial(draws_and_learns, make)) for n, make in LAYERS.items()},
    **{f"{n} tracks": (HOLES, partial(tracks, make)) for n, make in LAYERS.items()},
    "the paper's PPCA": (RELATED, lambda x: paper_ppca(4).fit(x)(x)),
    "basis_pursuit": (
        SCORES.double(),
        differentiated(lambda x: sparse.basis_pursuit(x[:8].T, x[9]).solution),
    ),
    "l1_analysis": (SCORES, lambda x: sparse.l1_analysis(x[:3], x[3:8], x[9, :3]).solution),
    "l1_synthesis": (SCORES, pursued),
    "beurling_lasso": (SCORES.double(), differentiated(spikes)),
    "reduce_atoms": (SCORES, lambda x: sparse.reduce_atoms(x.T, x[:, 0].abs())),
    "prune_trees": (SCORES, pruned),
    "sampling": (SCORES, sampled),
}


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    x, run = JOBS[request.param]
    return x, run, run(x).detach()


def test_gives_the_answer_of_the_cpu_where_the_data_is(job, place):
    x, run, expected = job
    result = run(x.to(place))
    assert result.device == place
    assert_near(result, expected, 1e-2)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x: torchhdr.LowRankLayer(4, penalty=1.0).fit(HOLES.to(x))(HOLES.to(x)),
        lambda x: torchhdr.SMPCalibrator().fit(x[:, 0], x.sum(1) > 0)(x[:9, 0]),
    ],
    ids=["low rank", "calibrator"],
)
def test_fits_in_deterministic_mode(fit, deterministic, gpu):
    x = torch.randn(5000, 2)  # enough rows that the calibrator bins them
    assert_near(fit(x.to(gpu)), fit(x).detach(), 1e-3)


def test_every_seeded_draw_names_its_device():
    """Generators are the CPU's, and the default device may be another."""
    draws = [
        (f"{path.name}:{call.lineno}", {keyword.arg for keyword in call.keywords})
        for path in Path(torchhdr.__file__).parent.rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call) and ast.unparse(call.func).startswith("torch.rand")
    ]
    assert draws
    assert [line for line, names in draws if "generator" in names and "device" not in names] == []
