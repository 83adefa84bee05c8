import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import torchhdr
from tests.data import mixed_frame
from torchhdr.cli import main

FRAME, Y = mixed_frame(120)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = FRAME.assign(height=Y, tall=np.where(Y > 2, "yes", "no"), one="x")
    table.loc[:2, "height"] = np.nan
    table.to_csv("trees.csv", index=False, sep=";", decimal=",")


def run(command):
    return main(command.split())


def test_regression_from_file_to_file(capsys):
    assert run("fit trees.csv --target height --drop tall --output model --time-limit 3") == 0
    report = capsys.readouterr().out
    for line in (
        "regression of 'height' on 117 rows",
        "left out: 3 rows",
        "category: wood",
        "rmse",
    ):
        assert line in report
    assert run("predict model trees.csv --output out.csv") == 0
    written = pd.read_csv("out.csv")
    assert list(written.columns) == ["height"]
    expected = torchhdr.load("model").predict(FRAME.assign(one="x"))
    np.testing.assert_allclose(written.height, expected, atol=1e-5)


def test_classification_to_standard_output(capsys):
    assert run("fit trees.csv --target tall --drop height --output model --time-limit 3") == 0
    capsys.readouterr()
    FRAME.mask(FRAME.index.to_series() == 7, axis=0).assign(one=None).to_csv("new.csv", index=False)
    assert run("predict model new.csv") == 0
    written = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(written.columns) == ["tall", "probability_no", "probability_yes"]
    assert len(written) == len(FRAME)
    assert ((written.tall == "yes") == (written.probability_yes > 0.5)).all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit trees.csv --target width --output model", "no column 'width'"),
        ("fit trees.csv --target one --output model", "one class only"),
        ("fit trees.csv --target tall --output ./trees.csv", "would be overwritten"),
        ("fit trees.csv --target tall --output no/model", "folder no does not exist"),
        ("fit none.csv --target tall --output model", "none.csv"),
        ("predict trees.csv trees.csv", "not a torchhdr model"),
    ],
)
def test_mistakes_give_one_line_and_write_nothing(capsys, tmp_path, command, message):
    before = (tmp_path / "trees.csv").read_bytes()
    assert run(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_help_loads_no_heavy_library():
    code = "import sys, torchhdr.cli as c; c._parser().format_help(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_impute_fills_holes_and_leaves_the_rest_as_typed(tmp_path):
    lines = ["price;rooms;town;sold"]
    lines += [
        f"-1 {200 + i},50;{i % 5};{'Nice' if i % 2 else '=Pau'};{13 + i % 9}/01/2024"
        for i in range(40)
    ]
    lines[3:6] = ["?;2;Nice;15/01/2024", ";;;", "-1 204,50;;;"]
    (tmp_path / "homes.csv").write_text("\n".join(lines))
    assert run("impute homes.csv --output filled.csv") == 0
    written = (tmp_path / "filled.csv").read_text().replace("'=", "=").splitlines()
    assert written[:3] + written[6:] == lines[:3] + lines[6:]
    assert written[5].startswith("-1 204,50;")
    filled = torchhdr.read_table("filled.csv")
    assert filled.shape == (40, 4)
    assert set(filled.town) == {"Nice", "'=Pau"}
    assert [dtype.kind for dtype in filled.dtypes] == ["f", "i", "O", "M"]
    assert filled.price.between(-1239.5, -1200.5).all()
    assert filled.sold.notna().all()


@pytest.mark.parametrize("method", ["", "--method low-rank", "--method ppca"])
def test_impute_recovers_high_values_that_hid_themselves(method):
    generator = np.random.default_rng(0)
    age = generator.normal(45, 10, 400)
    income = 900 * age + generator.normal(0, 5000, 400)
    table = pd.DataFrame({"age": age, "income": np.where(income > 45_000, np.nan, income)})
    table.to_csv("people.csv", index=False)
    assert run(f"impute people.csv {method} --mnar income --output filled.csv") == 0
    error = pd.read_csv("filled.csv").income.mean() - income.mean()
    assert abs(error) < 0.2 * (income.mean() - table.income.mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method sinkhorn --mnar height", "--mnar needs"),
        ("--mnar width", "['width'], which the table lacks"),
        ("--method ppca --mnar wood", "['wood'] hold labels"),
    ],
)
def test_impute_refuses_columns_that_it_cannot_correct(capsys, options, message):
    assert run(f"impute trees.csv {options}") == 1
    assert message in capsys.readouterr().err


def test_impute_invents_nothing_for_an_empty_column(capsys):
    FRAME.assign(unknown=None).to_csv("new.csv", index=False)
    assert run("impute new.csv --method low-rank") == 0
    written, report = capsys.readouterr()
    left = pd.read_csv(io.StringIO(written)).isna().sum()
    assert left.unknown == len(FRAME)
    assert left.drop("unknown").sum() == 0
    assert "unknown" in report


def test_skipped_column_keeps_its_holes_and_the_rest_are_counted(tmp_path, capsys):
    frame = mixed_frame(60)[0]
    frame.to_csv(tmp_path / "in.csv", index=False)
    options = ["--method=ppca", "--skip=wood", f"--output={tmp_path / 'out.csv'}"]
    assert main(["impute", str(tmp_path / "in.csv"), *options]) == 0
    filled = pd.read_csv(tmp_path / "out.csv")
    assert filled.isna().sum().tolist() == [0, frame.wood.isna().sum(), 0]
    assert f"trunk size: {frame['trunk size'].isna().sum()}" in capsys.readouterr().err


@pytest.mark.parametrize(("target", "cause"), [("day", "holds dates"), ("name", "hardly repeats")])
def test_dates_and_names_are_not_taken_for_classes(target, cause, tmp_path, capsys):
    days = pd.to_datetime(["2020-01-01", "2021-01-01"] * 20)
    frame = pd.DataFrame({"day": days, "name": [f"n{i}" for i in range(40)], "size": range(40)})
    frame.to_csv(tmp_path / "in.csv", index=False)
    options = [f"--target={target}", f"--output={tmp_path / 'model'}"]
    assert main(["fit", str(tmp_path / "in.csv"), *options]) == 1
    assert cause in capsys.readouterr().err
