import copy
from itertools import combinations

import lightgbm as lgb
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.data import classes, mixed_frame, numeric_table
from torchhdr import ForestMLP
from torchhdr.tables.infer import infer_schema
from torchhdr.trees.dense_mlp import DenseMLP
from torchhdr.trees.ensemble import holds_out

FRAME, Y = mixed_frame()
X = torch.from_numpy(infer_schema(FRAME, ["plot"]).encode_finite(FRAME))
TARGETS = {
    "regression": torch.tensor(1000 + 50 * Y).float(),
    "binary": torch.from_numpy(classes(Y, 2)),
    "multiclass": torch.from_numpy(classes(Y, 3)),
}
SIZES = {ForestMLP: {"n_members": 4, "n_trees": 8, "width": 16}, DenseMLP: {"width": 64}}
IDS = torch.arange(len(X))


def build(cls=ForestMLP, task="regression", x=X, y=None, **options):
    y = TARGETS[task].to(x.device) if y is None else y
    return cls.from_data(x, y, task=task, **{"categorical": [1, 2], **SIZES[cls], **options})


def train(network, x, y, n_steps=60, **options):
    optimizer = torch.optim.AdamW(network.parameter_groups(0.01))
    for _ in range(n_steps):
        optimizer.zero_grad()
        network.loss(x, y, **options).backward()
        optimizer.step()
    return network


@pytest.mark.parametrize("forest", ["xgboost", "random_forest"])
@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("cls", SIZES)
def test_learns_from_holes_and_categories(cls, task, forest, device):
    x, y = X.to(device), TARGETS[task].to(device)
    network = train(build(cls, task, x[:300], y[:300], forest=forest), x[:300], y[:300])
    prediction, y = network.predict(x[300:]), y[300:]
    # Holes hide a tenth of the signal.
    if task == "regression":
        assert (prediction - y).square().mean() < 0.3 * y.var()
    else:
        assert_close(prediction.sum(1), torch.ones(100, device=device))
        assert (prediction.argmax(1) == y).float().mean() > 0.75
    assert network.training


def test_member_learns_nothing_from_the_rows_it_holds_out():
    y, hidden = TARGETS["binary"], holds_out(IDS, 4)[:, 0]
    outputs = []
    for labels in (y, torch.where(hidden, 1 - y, y)):
        network = build(task="binary", y=labels, row_id=IDS, dropout=0.0, depth=2, categorical=())
        outputs.append(train(network, X, labels, n_steps=3, row_id=IDS)(X[~X.isnan().any(1)]))
    assert_close(outputs[0][:, 0], outputs[1][:, 0])
    assert (outputs[0][:, 2] - outputs[1][:, 2]).abs().max() > 0.01


@pytest.mark.parametrize("n_members", [1, 2, 3, 8, 12])
def test_held_out_scores_come_from_the_members_that_hold_each_row_out(n_members):
    network = build(n_members=n_members).eval()
    hidden = holds_out(IDS, n_members)
    rows, scores = network.score_held_out(X, IDS)
    assert torch.equal(rows, hidden.any(1).nonzero().flatten())
    assert_close(scores.flatten(0, 1).sort(0).values, network(X)[hidden].sort(0).values)
    assert_close(scores.sum(1), (network(X) * hidden[..., None]).sum(1)[rows])
    assert hidden.float().mean() == pytest.approx(1 / max(8, n_members), abs=0.01)


def test_loss_estimated_from_pairs_averages_to_the_whole_ensembles():
    network, y = build(), TARGETS["regression"]
    scores = y[:, None, None] + 100 * torch.randn(len(y), 4, 1)
    pairs = [network.row_losses(scores[:, pair], y) for pair in combinations(range(4), 2)]
    expected = (scores.mean(1)[:, 0] - y).square() / y.var(correction=0)
    assert_close(torch.stack(pairs).mean(0), expected, atol=1e-4, rtol=1e-4)


def test_weight_counts_as_repetition():
    network, y = build(dropout=0.0), TARGETS["regression"]
    weighted = network.loss(X[:2], y[:2], weight=torch.tensor([1.5, 0.5]))
    assert_close(weighted, network.loss(X[[0, 0, 0, 1]], y[[0, 0, 0, 1]]))


@pytest.mark.parametrize("cls", SIZES)
def test_reloads_without_data_and_draws_only_from_its_seed(cls):
    state = torch.get_rng_state()
    network, empty = build(cls, "multiclass"), nn.Sequential(cls())
    assert torch.equal(state, torch.get_rng_state())
    empty.load_state_dict(nn.Sequential(network).state_dict())
    for other in (empty[0], copy.deepcopy(network), build(cls, "multiclass")):
        assert torch.equal(other.predict(X), network.predict(X))
    assert not torch.equal(build(cls, "multiclass", seed=1).predict(X), network.predict(X))


@pytest.mark.parametrize("task", TARGETS)
def test_training_step_never_reads_a_value(task):
    """A step that waited for the device could not be captured in a CUDA graph."""
    network = build(task=task).to("meta")
    x, y, ids = (tensor.to("meta") for tensor in (X, TARGETS[task], IDS))
    network.loss(x, y, row_id=ids, weight=torch.ones_like(ids)).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize("cls", SIZES)
def test_other_precisions_and_odd_rows(cls):
    network = build(cls).eval()
    odd = torch.tensor([[torch.nan] * 3, [1e30, 77.0, -4.0]])
    x = torch.cat([X, odd])
    expected = network.predict(x)
    assert expected.isfinite().all()
    assert_close(network.predict(x[:1]), expected[:1])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(network.predict(x), expected, atol=2.0, rtol=0)  # the target spreads over 100
    assert_close(network.double().predict(x.double()).float(), expected, atol=0.05, rtol=0)


def test_parameter_groups_cover_every_parameter_once():
    network = build()
    grouped = [id(p) for group in network.parameter_groups() for p in group["params"]]
    assert sorted(grouped) == sorted(map(id, network.parameters()))


def test_members_share_out_every_tree_of_a_fitted_forest():
    x, y = numeric_table(missing=0.1)
    model = lgb.LGBMRegressor(n_estimators=40, num_leaves=4, verbose=-1).fit(x, y)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    network = build(x=x, y=y, forest=model, categorical=())
    assert network.trees.feature.shape == (40, 4)
    uses = torch.bincount(network.trees.feature[:, :3].flatten(), minlength=4)
    assert uses.tolist() == model.feature_importances_.tolist()
    assert (train(network, x, y).predict(x) - y).square().mean() < 0.3 * y.var()


def test_several_targets_and_more_classes_than_trees():
    y = torch.stack([TARGETS["regression"], -torch.tensor(Y).float()], 1)
    error = (train(build(y=y), X, y).predict(X) - y).square().mean(0)
    assert (error < 0.3 * y.var(0)).all()
    assert build(task="multiclass", y=torch.arange(len(X)) % 30).predict(X).shape == (len(X), 30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": torch.full((400,), torch.nan)}, "NaN or infinity"),
        ({"y": torch.ones(3)}, "y has 3"),
        ({"task": "binary", "y": torch.zeros(400)}, "one class only"),
        ({"task": "binary", "y": TARGETS["multiclass"]}, "label 2 is too large"),
        ({"task": "multiclass", "y": TARGETS["regression"]}, "integers"),
        ({"categorical": [0]}, "Column 0 is categorical"),
        ({"x": X.nan_to_num(torch.inf)}, r"Columns \[0, 1\] hold infinite"),
        ({"forest": "catboost"}, "forest must be one of"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)
