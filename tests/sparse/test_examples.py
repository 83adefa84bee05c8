import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "picture.png")])
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
        return names

    return run


def test_optimal_sampling_beats_uniform_on_a_photograph(run):
    uniform, *optimal = run("sparse_image.py")["errors"].values()
    assert max(optimal) < 0.15 < 0.4 < uniform


def test_measured_transition_follows_its_curve(run):
    names = run("sparse_transition.py")
    measured = 4 * (1 - names["success"]).sum(0)
    assert (measured - torch.tensor(names["predicted"])).abs().mean() < 1.5


def test_spikes_are_found(run):
    names = run("sparse_spikes.py")
    assert_close(names["spikes"].positions, names["positions"], atol=2e-3, rtol=0)
