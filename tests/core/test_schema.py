import numpy as np
import pandas as pd
import pytest

from torchhdr.tables.infer import infer_schema

COLUMNS = {
    "floats": [0.1, np.nan, -3.0],
    "singles": np.float32([0.1, 2, np.nan]),
    "nullable": pd.array([1, None, 3], "Int64"),
    "digits": ["1", " 2.5", "?"],
    "words": ["a ", None, "b"],
    "flags": [True, False, True],
    "levels": pd.Categorical(np.float32([0.1, 2, np.nan])),
    "codes": pd.Categorical([7, None, 9]),
    "days": pd.to_datetime(["2020-01-02", None, "1999-12-31"]).as_unit("ns"),
    "waits": pd.to_timedelta([1, None, 36], "h").as_unit("ns"),
}


@pytest.mark.parametrize("names", [list(COLUMNS), *([name] for name in COLUMNS)], ids=str)
def test_a_few_rows_are_encoded_as_they_are_among_many(names):
    few = pd.DataFrame(COLUMNS)[names]
    many = pd.concat([few] * 20)
    schema = infer_schema(many)
    np.testing.assert_array_equal(schema.encode(few), schema.encode(many)[:3])
    np.testing.assert_array_equal(
        [schema.encode(few[i : i + 1])[0] for i in range(3)], schema.encode(few)
    )
    assert schema.encode(few[:0]).shape == (0, len(names))


def test_iso_dates_as_text_are_dates():
    frame = pd.DataFrame({"day": ["1970-01-03", None, "1970-02-01 12:00"]})
    np.testing.assert_array_equal(infer_schema(frame).encode(frame)[:, 0], [2, np.nan, 31.5])
