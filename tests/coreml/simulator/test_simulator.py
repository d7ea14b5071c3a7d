import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import make_model
from harness.float64 import run_in_float64
from harness.quantized import normal
from onnxruntime_ep_coreml.coreml.package import layout
from onnxruntime_ep_coreml.coreml.package.building import ProgramBuilder
from onnxruntime_ep_coreml.coreml.package.layout import PackageError
from onnxruntime_ep_coreml.coreml.package.reader import read_package
from onnxruntime_ep_coreml.coreml.package.writer import write_package
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator

WEIGHT = np.arange(16, dtype=np.float32).reshape(4, 4)
X = np.ones((2, 4), np.float32)


@pytest.fixture
def path(tmp_path):
    b = ProgramBuilder()
    y = b("linear", x=b.input("x", "fp32", (2, 4)), weight=WEIGHT)
    b.output("y", b("reshape", x=b("transpose", x=y, perm=[1, 0]), shape=[8]))
    write_package(tmp_path / "a.mlpackage", b.finish(), opset=8)
    return tmp_path / "a.mlpackage"


def simulate(tmp_path, build, x):
    b = ProgramBuilder()
    b.output("y", build(b, b.input("x", "int32" if x.dtype == np.int32 else "fp32", x.shape)))
    write_package(tmp_path / "b.mlpackage", b.finish(), opset=8)
    return Simulator(tmp_path / "b.mlpackage").predict({"x": x})["y"]


def test_it_computes_from_the_files(path):
    weights = path / layout.WEIGHT_FILE
    weights.write_bytes(weights.read_bytes().replace(WEIGHT.tobytes(), (-WEIGHT).tobytes()))
    np.testing.assert_array_equal(Simulator(path).predict({"x": X})["y"], (X @ -WEIGHT.T).T.ravel())


def test_every_fp16_result_is_rounded_and_can_overflow(tmp_path):
    def square_and_back(b, x):
        x = b("cast", x=x, dtype="fp16")
        return b("real_div", x=b("mul", x=x, y=x), y=x)

    x = np.float32([1.001, 0.37, 255, 256, 1e-4])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16) * x.astype(np.float16) / x.astype(np.float16)
    assert expected[3] == np.inf and expected[4] == 0
    np.testing.assert_array_equal(
        simulate(tmp_path, square_and_back, x), expected.astype(np.float32), strict=True
    )


def test_a_negative_index_is_out_of_range_as_in_core_ml(tmp_path):
    with pytest.raises(RuntimeError, match="out of range"):
        simulate(tmp_path, lambda b, x: b("gather", x=WEIGHT, indices=x, axis=0), np.int32([-1]))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": X.astype(np.int64)}, "x: value type not convertible"),
        ({"x": np.broadcast_to(X, X.shape)}, "writable, contiguous"),
        ({"x": X[:1]}, r"x has the shape \(1, 4\), but the model takes \(2, 4\)"),
        ({"z": X}, r"takes the features \['x'\], but got \['z'\]"),
    ],
)
def test_it_refuses_the_inputs_that_core_ml_refuses(path, feeds, message):
    with pytest.raises(RuntimeError, match=message):
        Simulator(path).predict(feeds)


def test_threads_predict_at_the_same_time(path):
    simulator = Simulator(path)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: simulator.predict({"x": X * i})["y"], range(64)))
    np.testing.assert_array_equal(results, [(X * i @ WEIGHT.T).T.ravel() for i in range(64)])


@pytest.mark.parametrize("file", [layout.MODEL_FILE, layout.WEIGHT_FILE])
@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.97])
def test_a_missing_or_truncated_file_names_the_package(path, file, kept):
    data = (path / file).read_bytes()
    (path / file).unlink()
    if kept is not None:
        (path / file).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(PackageError, match=r"a\.mlpackage is damaged|Cannot read the package .*a\.mlpackage"):
        Simulator(path)


def test_a_changed_byte_gives_a_package_error_or_a_model_that_runs(path):
    model, draw = path / layout.MODEL_FILE, random.Random(0)
    sound, refused = model.read_bytes(), 0
    for _ in range(400):
        data = bytearray(sound)
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        model.write_bytes(data)
        try:
            assert Simulator(path).predict({"x": X})["y"].shape == (8,)
        except PackageError:
            refused += 1
    assert refused > 200


def test_a_package_of_a_newer_format_says_so(path):
    spec = read_package(path).spec
    spec.description.metadata.userDefined[layout.METADATA_KEY] = '{"version": 999}'
    (path / layout.MODEL_FILE).write_bytes(spec.SerializeToString())
    with pytest.raises(PackageError, match="written by a newer version"):
        Simulator(path)


def test_an_unknown_function_lists_the_known_ones(path):
    with pytest.raises(PackageError, match='has no function "other". It has: main.'):
        Simulator(path, "other")


def test_a_convolution_rounds_less_than_on_the_cpu_back_end(check):
    model, weight = "(float[1,64,300] x) => (y) { y = Conv<pads = [2, 2]>(x, w) }", normal(64, 64, 5) / 18
    feeds = {"x": normal(1, 64, 300)}
    (truth,) = run_in_float64(make_model(model, initializers={"w": weight}), feeds)
    simulated, on_cpu = (
        np.std(check(model, feeds, initializers={"w": weight}, backends=[backend])[0] - truth)
        for backend in ("Simulator", "CPU")
    )
    assert simulated < 0.7 * on_cpu
