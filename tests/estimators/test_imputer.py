import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import torchhdr
from torchhdr import SinkhornImputer


def make_frames(n_rows=300):
    generator = np.random.default_rng(0)
    size = generator.normal(size=n_rows)
    truth = pd.DataFrame(
        {
            "id": [f"row-{i}" for i in range(n_rows)],
            "size": size.astype(np.float32),
            "weight": 1000 + 50 * size + generator.normal(size=n_rows),
            "rooms": (5 + 2 * size).round(),
            "kind": np.where(size > 0, "large", "small"),
            "grade": pd.Categorical(np.digitize(size, [-0.5, 0.5]) * 10),
            "big": pd.array(size > 1, "boolean"),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta((30 * size).round(), "D"),
        },
        index=np.arange(n_rows)[::-1],
    )
    return truth, truth.mask((generator.random(truth.shape) < 0.15) & (truth.columns != "id"))


TRUTH, HOLES = make_frames()


@pytest.fixture(scope="module")
def imputer():
    return SinkhornImputer(n_steps=60).set_output(transform="pandas").fit(HOLES[:200])


def test_new_rows_get_valid_values_near_the_truth(imputer):
    truth, holes = TRUTH[200:], HOLES[200:]
    filled = imputer.transform(holes.iloc[:, ::-1].assign(extra=1))
    assert filled.notna().all(axis=None)
    assert filled.index.equals(holes.index)
    assert ((filled == holes) | holes.isna()).all(axis=None)
    assert [dtype.kind for dtype in filled.dtypes] == [dtype.kind for dtype in truth.dtypes]
    assert (filled.rooms % 1 == 0).all()
    assert (filled.weight - truth.weight)[holes.weight.isna()].abs().mean() < 8
    assert (filled.sold - truth.sold)[holes.sold.isna()].abs().mean() < pd.Timedelta(days=5)
    for name in ("kind", "grade", "big"):
        assert (filled[name] == truth[name])[holes[name].isna()].mean() > 0.75


def test_unseen_level_and_empty_column_survive():
    frame = pd.DataFrame({"a": [1.5, 2.5, np.nan], "b": ["x", None, "x"], "c": np.nan})
    imputer = SinkhornImputer(n_steps=3, append_mask=True).fit(frame)
    row = imputer.transform(pd.DataFrame({"a": [9.0], "b": ["new"], "c": [np.nan]}))
    assert row.tolist() == [[9.0, "new", 0.0, 0.0, 0.0, 1.0]]
    assert list(imputer.get_feature_names_out()[2:4]) == ["c", "missing_a"]


def test_pipeline_and_polars():
    names = ["size", "rooms", "weight"]
    pipeline = make_pipeline(SinkhornImputer(n_steps=20), Ridge()).fit(HOLES[names], TRUTH["size"])
    assert pipeline.score(HOLES[names], TRUTH["size"]) > 0.95
    table = pl.from_pandas(HOLES[[*names, "kind"]])
    filled = SinkhornImputer(n_steps=3).set_output(transform="polars").fit_transform(table)
    assert filled.schema == table.schema
    assert filled.null_count().sum_horizontal().item() == 0


def test_draws_differ_only_in_the_holes(imputer):
    first, second = imputer.draw(HOLES, 0), imputer.draw(HOLES, 1)
    assert not first.equals(second)
    assert ((first == second) | HOLES.isna()).all(axis=None)
    pd.testing.assert_frame_equal(first, imputer.draw(HOLES, 0))


def test_saved_imputer_fills_the_same(imputer, tmp_path):
    imputer.save(tmp_path / "imputer")
    loaded = torchhdr.load(tmp_path / "imputer").set_output(transform="pandas")
    pd.testing.assert_frame_equal(
        loaded.transform(HOLES), imputer.transform(HOLES), check_exact=True
    )


def test_infinity_names_its_column(imputer):
    with pytest.raises(ValueError, match=r"\['weight'\] hold infinite"):
        imputer.transform(HOLES.assign(weight=np.inf))


def test_durations_large_integers_and_empty_text_keep_their_types():
    frame = pd.DataFrame(
        {
            "wait": pd.to_timedelta([90, None, 90], "min"),
            "count": pd.array([2**53 + 1, 2**53 + 1, None], "Int64"),
            "note": pd.array([None] * 3, "str"),
        }
    )
    imputer = SinkhornImputer(n_steps=3).set_output(transform="pandas").fit(frame)
    filled = imputer.transform(frame.assign(note="late"))
    assert filled.wait.tolist() == [pd.Timedelta(minutes=90)] * 3
    assert filled["count"].tolist() == [2**53 + 1, 2**53 + 1, 2**53]
    assert filled.note.tolist() == ["late"] * 3
