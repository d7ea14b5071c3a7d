"""Shapes, values, options and input files, as people type and save them."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.inputs.workload import Request

IDS = np.array([[3, 1, 4]])
MASK = np.array([[1, 1, 0]])


def feeds_of(model, shapes=(), dims=(), values=(), inputs=None, seed=0):
    return Request.read(model, shapes, dims, values, inputs, seed).workload().feeds


@pytest.mark.parametrize(
    "words",
    [
        *(
            ["--shape", f"ids={s}"]
            for s in ["2x5", "2 X 5", "2×5", "2,5", "[2, 5]", "(2, 5,)", "2*5", "２x５"]
        ),
        *(["--shape", each] for each in [" ids = 2x5 ", "IDS=2x5", "ids:2x5", '"ids"=“2x5”', "2x5"]),
        ["--shape", "ids=2", "X", "5"],
        ["--shape=ids=[2,", "5]"],
        ["--shape", "ids=2x5", "--shape", "ids=2x5"],
        ["--dim", "batch=2", "--dim", "Length = 5"],
    ],
)
def test_sizes_are_read_as_they_are_meant(cli, encoder, words):
    (partition,) = cli("explain", encoder, *words, "--json").json["partitions"]
    assert partition["core_ml"]["shapes"] == {"ids": [2, 5], "mask": [2, 5]}


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(0, 10**9), max_size=7), st.sampled_from(["x", " X ", "×", ",", ", ", " "]))
def test_any_shape_reads_back(shape, separator):
    assert flags.read_sizes(f"[{separator.join(map(str, shape))}]", "--shape", "") == tuple(shape)


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ([], ["inputs ids [batch, length], mask", "--shape ids=NxN", "--dim batch=N --dim length=N"]),
        (["--dim", "batch=1"], ["--shape ids=1xN", "--dim length=N"]),
        (["--shape", "id=1x4"], ['no input "id"', 'Did you mean "ids"?']),
        (["--dim", "len=4"], ['Did you mean "length"?']),
        (["--shape", "ids=4"], ["[batch, length]", "cannot be [4]"]),
        (["--shape", "ids=-1x4"], ['cannot read "-1x4"']),
        (["--shape", "ids=1x16,000"], ['cannot read "1x16,000"']),
        (["--dim", "length=1,128"], ["one number"]),
        (["--shape", "ids=1x4", "--dim", "batch=2"], ["--dim makes batch 2"]),
        (["--shape", "ids=1x4", "--shape", "ids=1x8"], ["one shape"]),
        (["--shape", "ids=999999999x999999999"], ["of memory"]),
        (["--shape", "1x4", "--value", "ids=1.5"], ["ids is int64"]),
        (["--shape", "1x4", "--value", "ids=1,2"], ["2 numbers", "has 4"]),
        (["--shape", "1x4", "--value", "ids=16,000"], ["cannot read"]),
        (["--shape", "1x4", "--value", "ids=50"], ["cannot run on these inputs", "embed", "50"]),
        (["--option", "Precision"], ["has no value"]),
        (["--option", "SpecializationStrategy=Fast"], ['Did you mean "FastPrediction"?']),
        (["--option", "Backend=CPU", "--option", "Backend=Simulator"], ["given twice"]),
        (["--tolerance", "much"], ["--tolerance"]),
        (["--shapes", "1x4"], ["--shapes"]),
    ],
)
def test_a_wrong_flag_is_one_line(cli, encoder, words, parts):
    cli("verify", encoder, *words).assert_error(2, *parts)


def test_options_are_read_as_they_are_meant():
    typed = ["specializationstrategy = fastprediction", "ProfileComputePlan=True", "precision:'fp16'"]
    assert flags.read_options([*typed, "ModelCacheDirectory=/a=b:c"]) == {
        "SpecializationStrategy": "FastPrediction",
        "ProfileComputePlan": "1",
        "Precision": "Float16",
        "ModelCacheDirectory": "/a=b:c",
    }


def test_a_name_may_hold_the_separators(save):
    model = save('(float[N] "input:0=a") => (float[N] y) { y = Relu("input:0=a") }')
    assert feeds_of(model, ["input:0=a=7"])["input:0=a"].shape == (7,)


def test_seeded_ids_cover_their_table_and_masks_are_ones(encoder):
    feeds = feeds_of(encoder, ["ids=4x200"])
    assert (feeds["ids"].min(), feeds["ids"].max()) == (0, 49)
    assert (feeds["mask"] == 1).all()
    np.testing.assert_array_equal(feeds_of(encoder, ["ids=4x200"])["ids"], feeds["ids"])
    assert (feeds_of(encoder, ["ids=4x200"], seed=1)["ids"] != feeds["ids"]).any()


def test_values_give_elements_and_a_shape(encoder):
    feeds = feeds_of(encoder, values=["ids=[3, 1, 4]", "mask=False"])
    assert {name: array.tolist() for name, array in feeds.items()} == {"ids": [[3, 1, 4]], "mask": [[0] * 3]}


def write_test_data(path):
    folder = path / "test_data_set_0"
    folder.mkdir(parents=True)
    for i, array in enumerate([IDS, MASK]):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"input_{i}.pb")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savez(path, mask=MASK, ids=IDS),
        lambda path: np.savez(path, IDS, MASK),
        lambda path: np.savez_compressed(path, ids=IDS.astype(">i4"), mask=MASK.astype(bool)),
        lambda path: np.savez(path, ids=np.asfortranarray(IDS, np.float64), Mask=MASK),
        write_test_data,
    ],
)
def test_inputs_are_read_however_they_were_saved(encoder, tmp_path, write):
    write(tmp_path / "real inputs é.npz")
    feeds = feeds_of(encoder, inputs=tmp_path / "real inputs é.npz")
    for name, expected in {"ids": IDS, "mask": MASK}.items():
        np.testing.assert_array_equal(feeds[name], expected.astype(np.int64), strict=True)


def test_inputs_that_a_file_lacks_are_made_up_to_match(cli, encoder):
    np.save("ids.npy", IDS)
    assert "mask 1x3 (seeded: mask)" in cli("verify", encoder, "--inputs", "ids.npy").out


@pytest.mark.parametrize(
    ("write", "part"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "no input_0.pb"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"PK\3\4 cut short"), "damaged"),
        (lambda path: np.savez(path, {"ids": IDS}), "numpy.savez(path, **feeds)"),
        (lambda path: np.savez(path), "no arrays"),
        (lambda path: np.savez(path, tokens=IDS), 'no input "tokens"'),
        (lambda path: np.savez(path, ids=IDS[0]), "cannot be [3]"),
        (lambda path: np.savez(path, ids=IDS + 0.5), "ids is int64"),
    ],
)
def test_a_wrong_input_file_is_one_line(cli, encoder, tmp_path, write, part):
    write(tmp_path / "inputs.npz")
    cli("verify", encoder, "--inputs", "inputs.npz").assert_error(2, part)


def test_all_missing_sizes_are_asked_for_at_once(cli, save):
    model = save(
        "(float[B,S] a, float[B,T] b, float[?,2] c) => (y, z) { y = Concat<axis = 1>(a, b) z = Neg(c) }"
    )
    cli("verify", model).assert_error(2, "Add --dim B=N --dim S=N --dim T=N --shape c=Nx2, or")
    assert cli("verify", model, "--dim=B=1", "--dim=S=2", "--dim=T=3", "--shape=c=4x2").status == 0
