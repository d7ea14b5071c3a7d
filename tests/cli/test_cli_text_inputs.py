"""Inputs in JSON and CSV files, as programs and spreadsheets save them."""

import zipfile

import numpy as np
import pytest

from onnxruntime_ep_coreml.cli.inputs.workload import Request

TABLE = [[1.5, -2, 3], [4, 0.25, 6000]]


@pytest.fixture
def read(save, tmp_path):
    def feeds_of(inputs, name, content):
        first = inputs.split(", ")[0].split()[-1]
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        model = save(f"({inputs}) => (y) {{ y = Identity({first}) }}")
        feeds = Request.read(model, (), (), (), tmp_path / name).workload().feeds
        return {name: array.tolist() for name, array in feeds.items()}

    return feeds_of


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", "[[1.5, -2, 3], [4, 0.25, 6e3]]"),
        ("a.JSON", '\ufeff{"X": [[1.5, -2, 3], [4, 0.25, 6000]]}\r\n'),
        ("a.json", '{"x": [[1.5, -2, 3], [4, 0.25, 6000]]}'.encode("utf-16")),
        ("a.csv", "1.5,-2,3\n4,0.25,6000"),
        ("a.csv", '\ufeffa,b,c\r\n"1.5", −2 ,3,\r\n,,,\r\n4,.25,6E+03,\r\n\r\n'),
        ("a.csv", "Maße;;\n\nHöhe;b;c\n1,5;-2;3\n4;0,25;6000\n".encode("cp1252")),
        ("a.csv", ",0,1,2\n0,1.5,-2,3\n1,4,0.25,6000\n"),
        ("a.csv", '"","a","b","c"\n"one",1.5,-2,3\n"two",4,0.25,6000\n'),
        ("a.txt", "a\tb\tc\n1.5\t-2\t3\n4\t0.25\t6000\n".encode("utf-16")),
        ("a.txt", "# 2 rows\n  1.5e+00  -2  3\n  4  0.25  6000\n"),
    ],
)
def test_a_table_is_read_however_it_was_saved(read, name, content):
    assert read("float[N,M] x", name, content) == {"x": TABLE}


@pytest.mark.parametrize(
    ("declared", "content", "expected"),
    [
        ("int64[N] x", f"1,{2**53 + 1}", [1, 2**53 + 1]),
        ("int64[N] x", "x\n1\n2", [1, 2]),
        ("int64[N,1,2,2] x", "1,2,3,4", [[[[1, 2], [3, 4]]]]),
        ("int64[1,2,2] x", "1,2\n3,4", [[[1, 2], [3, 4]]]),
        ("int64[1,2] x", "1\n2", [[1, 2]]),
        ("int64 x", "7", 7),
    ],
)
def test_a_table_takes_the_rank_of_its_input(read, declared, content, expected):
    assert read(declared, "a.csv", content) == {"x": expected}


def test_keys_columns_and_file_names_choose_among_inputs(read):
    inputs, expected = "float[N,1] age, int64[N] kind", {"age": [[1.5], [2]], "kind": [3, 4]}
    assert read(inputs, "a.csv", "Kind,age\n3,1.5\n4,2") == expected
    assert read(inputs, "a.json", '{"kind": [3, 4], "age": [[1.5], [2]]}') == expected
    assert read(inputs, "kind.csv", "3\n4")["kind"] == [3, 4]
    assert read("string[N] x", "a.json", '["Zoë", "1"]') == {"x": ["Zoë", "1"]}


@pytest.mark.parametrize(
    ("name", "content", "part"),
    [
        ("ids.csv", "1,2\n3", "line 2 has 1 value, but line 1 has 2"),
        ("ids.csv", "a,b,c\n1,,3", "line 2 has an empty cell"),
        ("ids.csv", "1,2\n3,four", 'line 2 has "four"'),
        ("ids.csv", "1;1,234", 'line 1 has "1,234"'),
        ("ids.csv", "1\n2,5\n3", 'line 2 has "2,5"'),
        ("ids.csv", "#DIV/0!,2\n3,4", 'line 1 has "#DIV/0!"'),
        ("ids.csv", "a,b,c\n1,2,", "line 2 has 2 values, but line 1 has 3"),
        ("ids.csv", "1,5;1.234", "decimal comma"),
        ("ids.csv", "", "no row of numbers"),
        ("a.csv", "1,2", "which input it is for"),
        ("a.csv", "ids,label\n1,2", 'no input "label"'),
        ("a.json", '{"ids":\n[[1, 2]', "line 2"),
        ("a.json", '{"ids": [[1, 2], [3]]}', "lists of equal length"),
        ("a.json", '{"ids": [[1, null]]}', "only numbers"),
        ("a.png", "PNG", "not an .npz, .npy, .json, .csv"),
    ],
)
def test_a_fault_in_a_file_is_named(cli, encoder, tmp_path, name, content, part):
    (tmp_path / name).write_text(content)
    cli("verify", encoder, "--inputs", name).assert_error(2, name, part)


def test_a_workbook_is_not_called_empty(cli, encoder):
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    cli("verify", encoder, "--inputs", "a.xlsx").assert_error(2, "not an .npz")


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_what_numpy_writes_reads_back(read, tmp_path, delimiter):
    table = np.random.default_rng(0).standard_normal((5, 7), np.float32)
    np.savetxt(tmp_path / "saved", table, delimiter=delimiter, header="five rows")
    assert read("float[N,7] x", "a.csv", (tmp_path / "saved").read_bytes()) == {"x": table.tolist()}
