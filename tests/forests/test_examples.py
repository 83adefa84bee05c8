import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_only_adaptive_forests_interpolate_at_a_low_risk(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "risk.png")])
    results = runpy.run_path(str(EXAMPLES / "interpolation.py"))
    errors, risks = results["errors"], results["risks"]
    assert (tmp_path / "risk.png").read_bytes().startswith(b"\x89PNG")
    assert max(errors["median"][24], errors["breiman"][24]) < 1e-4
    assert risks["centred"][10] > 2 * risks["void_free"][10]
    assert risks["centred"][24] > 5 * max(risks["median"][24], risks["breiman"][24])


def test_checkpoints_help_when_a_season_returns():
    totals = runpy.run_path(str(EXAMPLES / "growing_experts.py"))["totals"]
    assert totals["mixture"] < 0.5 * totals["first learner"]
