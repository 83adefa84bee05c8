"""The examples, and the Python blocks of the README and the docs, run as written."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
PAGES = [page for page, text in DOCS.items() if "```python" in text and page.name != "api.md"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", DOCS[page], re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {})


def test_api_reference_is_current():
    rendered = runpy.run_path(str(ROOT / "docs/make_api.py"))["render"]()
    assert DOCS[ROOT / "docs/api.md"] == rendered, "Run make api."


@pytest.mark.parametrize("page", sorted(DOCS), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", DOCS[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def run(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_demo_scores_both_models(capsys):
    run("demo.py")
    accuracies = re.findall(r"accuracy ([\d.]+)", capsys.readouterr().out)
    assert [float(accuracy) > 0.93 for accuracy in accuracies] == [True, True]


@pytest.mark.parametrize(
    ("name", "metric"),
    [("lightning_script.py", "test_accuracy"), ("imputation_in_a_network.py", "accuracy")],
)
def test_lightning_example_learns(name, metric):
    assert run(name)["trainer"].callback_metrics[metric] > 0.88


@pytest.mark.parametrize("name", ["calibration.py", "pipeline.py"])
def test_calibrated_example_scores_well(name):
    scores = run(name)["trainer"].callback_metrics
    assert scores["test_log_loss"] < min(1.2, scores["test_log_loss_before"])


def test_shapes_are_drawn(tmp_path):
    run("shapes.py")
    assert (tmp_path / "shapes.png").read_bytes().startswith(b"\x89PNG")
