import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from torchhdr import read_table
from torchhdr.tables.infer import infer_schema
from torchhdr.tables.target import looks_like_classes
from torchhdr.tables.write import to_csv_text

CLEAN = """city,price,rooms,sold
Besançon,1234.5,3,2024-01-31
"Paris, 5e",,2,2024-02-01
Nîmes,-0.25,10,2024-03-02
"""
EXPECTED = pd.DataFrame(
    {
        "city": ["Besançon", "Paris, 5e", "Nîmes"],
        "price": [1234.5, np.nan, -0.25],
        "rooms": [3, 2, 10],
        "sold": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-03-02"]),
    }
)
FRENCH = """city;price;rooms;sold;;
Besançon;1 234,5;3;31/01/2024;;
Paris, 5e;#N/A;2;01/02/2024;;
;;;;;
Nîmes;-0,25;10;02/03/2024;;
"""
VARIANTS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac lines": CLEAN.replace("\n", "\r").encode(),
    "utf-16 tabs": FRENCH.replace(";", "\t").encode("utf-16"),
    "french": FRENCH.encode(),
    "title": f"Sales\nExported on,2024-04-01,,\n\n{CLEAN}\n\n".encode(),
    "padded": CLEAN.replace(",,", ", ? ,").replace(",3,", ", 3 ,").encode(),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)").encode(),
    "pasted": CLEAN.replace("s, 5e", "s,\u00a05e").replace("1234", "１２３４").encode(),
    "minus behind": CLEAN.replace("-0.25", "0.25-").encode(),
    "header again, wider": CLEAN.replace("Nîmes", "city,price,rooms,sold,\nNîmes").encode(),
    "header again": CLEAN.replace("Nîmes", "city,price,rooms,sold\nNîmes").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read


def assert_expected(frame):
    pd.testing.assert_frame_equal(frame.astype({"sold": EXPECTED.sold.dtype}), EXPECTED)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_frame(read, name):
    assert_expected(read(VARIANTS[name]))


def test_other_formats(read, tmp_path):
    assert_expected(read(gzip.compress(CLEAN.encode()), "table.csv.gz"))
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("table.csv", CLEAN)
    EXPECTED.to_parquet(tmp_path / "table.parquet")
    EXPECTED.to_excel(tmp_path / "table.xlsx", index=False, startrow=2)
    for suffix in ("zip", "parquet", "xlsx"):
        assert_expected(read_table(tmp_path / f"table.{suffix}"))


def test_codes_stay_text_and_na_is_missing_elsewhere(read):
    frame = read("country,zip,colour,n\nNA,01234,red,NA\nFR,75005,NA,2\n")
    assert frame.country.tolist() == ["NA", "FR"]
    assert frame.zip.tolist() == ["01234", "75005"]
    assert frame[["colour", "n"]].isna().to_numpy().tolist() == [[False, True], [True, False]]


def test_schema_keeps_a_category_as_it_was_read_at_fit(read):
    schema = infer_schema(read("size,country\n1.50,NA\nXL,FR\n"))
    frame = read("size,country\n1.50,NA\n", schema=schema)
    assert schema.encode(frame).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("content", "message", "option", "value"),
    [
        ("a;b\n1.234;x\n", "decimal=", {"decimal": ","}, 1234),
        ("a\tb\n1,234\tx\n", "decimal=", {"decimal": ","}, 1.234),
        ("a,b\n01/02/2024,x\n", "day_first=", {"day_first": True}, pd.Timestamp("2024-02-01")),
        ("39, clerk\n50, cook\n", "header=False", {"header": False}, 39),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(read, content, message, option, value):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **option).iloc[0, 0] == value


def test_sentinel(read):
    frame = read("a;b\n-200;-200,0\n1;2,5\n", missing=[-200])
    assert frame.fillna(0).to_numpy().tolist() == [[0, 0], [1, 2.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a table"),
        (b"a,b\n1,2\n3,4\n5,6,7\n", "Line 4 has 3 cells"),
        (b"a,b\n1,2\n3,4\n5\n", "Line 4 has 1 cells"),
        (b'a,b\n1,2\n3,"x\n5,6\n', "quote opens after line 2"),
        (b"a,b\n,kg\n" + b"x,1\n" * 6, "Line 2 holds units"),
        (b"a,b\n" + b"x,1\n" * 6 + b"Total,6\n", "Line 8 is a row of totals"),
        (b"a,a\n1,2\n", "Two columns are named 'a'"),
    ],
)
def test_broken_files_are_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_kinds_of_column():
    n = np.arange(60)
    frame = pd.DataFrame(
        {
            "id": [f"c-{i}" for i in n],
            "empty": np.nan,
            "charges": [" ", *map(str, n[1:] / 2)],
            "member": n % 2 == 0,
            "zip": [f"0{i % 30}" for i in n],
            "day": pd.Timestamp("1970-01-03"),
        }
    )
    schema = infer_schema(frame)
    kinds = ["ignored", "ignored", "number", "category", "category", "date"]
    assert [column.kind for column in schema.columns] == kinds
    np.testing.assert_array_equal(schema.encode(frame)[:2], [[np.nan, 1, 0, 2], [0.5, 0, 1, 2]])


def test_text_cannot_become_a_formula():
    frame = pd.DataFrame({"=a": ["=1+1", "@x", "-2", "+cmd|x", "ok"], "b": -1.5})
    lines = ["'=a,b", "'=1+1,-1.5", "'@x,-1.5", "-2,-1.5", "'+cmd|x,-1.5", "ok,-1.5"]
    assert to_csv_text(frame).splitlines() == lines


def test_booleans_match_however_they_are_spelled(read):
    schema = infer_schema(read("a,b\nTRUE,x\nFALSE,y\nNA,x\n"))
    assert schema.columns[0].levels == ("False", "True")
    for table in (read("a,b\ntrue,y\n", schema=schema), pd.DataFrame({"a": [1], "b": [" y"]})):
        assert schema.encode(table).tolist() == [[1, 1]]


@pytest.mark.parametrize("first", ["7", "0.5", "0,5"])
@pytest.mark.parametrize(
    ("last", "value"),
    [
        *[(text, text) for text in ("01234", "-01", "1234567890123456", "Infinity", "1e", "True")],
        *[(hole, np.nan) for hole in ("", "NA", "nUlL", " ? ", "-200")],
        *[("1e-05", 1e-5), (" 12 ", 12), ("1 200", 1200), ("$3", 3), ("50%", 0.5), ("inf", np.inf)],
    ],
)
def test_a_cell_far_down_counts_like_any_other(read, first, last, value):
    frame = read("size;n\n" + f"large;{first}\n" * 300 + f"large;{last}\n", missing=[-200])
    top = first if isinstance(value, str) else float(first.replace(",", "."))
    np.testing.assert_equal(frame.n.iloc[[0, -1]].tolist(), [top, value])


@pytest.mark.parametrize("block", [1, 2, 3, 5])
def test_codes_are_found_across_blocks(read, monkeypatch, block):
    monkeypatch.setattr("torchhdr.tables.columns._BYTES_PER_BLOCK", block)
    frame = read("a,b,c\n" + "1,2,3\n" * 20 + "01,1e-05,03\n")
    assert frame.iloc[-1].tolist() == ["01", 1e-5, "03"]


def test_a_cell_far_down_settles_the_decimal_mark(read):
    start = "a;b\n" + "1.234;x\n" * 300
    assert read(start + "0.5;x\n").a[0] == 1.234
    assert read(start + "0,5;x\n").a[0] == 1234


@pytest.mark.parametrize("decimal", ".,")
def test_floats_come_back_to_the_last_bit(read, decimal):
    x = np.random.default_rng(0).normal(size=(500, 3)) * [1, 1e-9, 1e9]
    frame = pd.DataFrame(x, columns=list("abc"))
    assert read(frame.to_csv(index=False, sep=";", decimal=decimal)).equals(frame)


def test_lines_are_counted_across_a_cell_of_several(read):
    content = 'a,b\n"x\r\ny ""z""",1\nw,2\n'
    assert read(content).a.tolist() == ['x\ny "z"', "w"]
    with pytest.raises(ValueError, match="Line 5 has 1 cells"):
        read(content + "v\n")


def test_no_header_and_a_hole_in_the_first_cell(read):
    assert read(",1\n2,3\n", header=False).fillna(0).to_numpy().tolist() == [[0, 1], [2, 3]]


def test_a_cover_note_is_passed_over(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        pd.DataFrame({"Read me": ["Exported today"]}).to_excel(book, sheet_name="a", index=False)
        EXPECTED.to_excel(book, sheet_name="b", index=False)
    assert_expected(read_table(tmp_path / "table.xlsx"))


def test_common_codes_stay_text_when_only_the_pooled_ones_showed_it(read):
    frame = pd.DataFrame({"code": ["250.10", "251.10"] * 5 + [f"V{i % 28}" for i in range(30)]})
    schema = infer_schema(frame, pool_rare=True)
    codes = schema.encode(read("code,a\n251.10,1\n250.10,2\n", schema=schema))
    assert [schema.columns[0].levels[int(code)] for code in codes[:, 0]] == ["251.10", "250.10"]


def test_schema_applies_to_names_in_another_case(read):
    schema = infer_schema(read("size,sold\n1.50,31/01/2024\nXL,30/01/2024\n"))
    frame = read("SIZE,Sold\n1.50,31/01/2024\n", schema=schema)
    assert frame.iloc[0].tolist() == ["1.50", pd.Timestamp("2024-01-31")]


@pytest.mark.parametrize("n_rows", [200, 20_000])
def test_counts_are_not_taken_for_classes(n_rows):
    generator = np.random.default_rng(0)
    for counts in (generator.poisson(4, n_rows), generator.geometric(0.5, n_rows) - 1):
        with pytest.raises(ValueError, match="counts or classes"):
            looks_like_classes(pd.Series(counts))
    assert looks_like_classes(pd.Series(generator.integers(0, 13, n_rows)))
    uneven = generator.choice(6, n_rows, p=[0.3, 0.4, 0.01, 0.2, 0.04, 0.05])
    assert looks_like_classes(pd.Series(uneven))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("word", ["—", "€", "°C", "é", "℃", "No–one"])
def test_a_few_symbols_among_much_ascii_keep_their_meaning(word, encoding, tmp_path):
    path = tmp_path / "table.csv"
    lines = ["job,days", *["management,−1", "technician,30"] * 30, f"a {word},2"]
    path.write_text("\n".join(lines), encoding)
    table = read_table(path)
    assert table.days.tolist() == [-1, 30] * 30 + [2]
    assert table.job.iloc[-1] == f"a {word}"


def test_text_in_no_known_encoding_is_refused(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("name,size\n東京、日本,1\n大阪、日本,2\n", "shift_jis")
    with pytest.raises(ValueError, match="UTF-8"):
        read_table(path)
