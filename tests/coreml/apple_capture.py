"""A pytest plugin that records Apple's op tests from the coremltools wheel where they would predict.

Each case is a package that Apple's own serialiser wrote, with Apple's inputs and expected values.
test_apple_ops.py runs it in a process of its own, since it changes coremltools.
"""

import json
import random
import re
import zlib
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import mil, testing_reqs
from coremltools.converters.mil.backend.mil.load import load as serialise
from coremltools.converters.mil.mil import Builder, Function, types
from coremltools.converters.mil.mil.ops.tests import testing_utils
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

from onnxruntime_ep_coreml.coreml import package

# They make the edges legal and touch no op. Optimising passes would replace the op under test.
PASSES = [
    "mil_backend::adjust_io_to_supported_types",
    "common::dead_code_elimination",
    "mil_backend::sanitize_name_strings",
    "common::dedup_op_and_var_names",
]
# Classes that hold none of our ops, or none alone.
OTHER_CLASSES = re.compile(
    r"Test(Crop|Resample|Resize|UpsampleBilinear|Affine$|NonMax|GRU|RNN|While|Cond|List|Einsum|\w*Nd$"
    r"|Constexpr(Lut|Sparse|Cast)|Joint|Normalization(Batch|Instance|L2|Local)|SliceBySize|SliceUpdate)"
)


def pytest_addoption(parser):
    parser.addoption("--into", type=Path)
    parser.addoption("--ops", type=str.split)
    parser.addoption("--per-test", type=int, help="how many of a test's parameter sets to take")


def pytest_configure(config):
    recorder = Recorder(config.getoption("into"), set(config.getoption("ops")))
    config.pluginmanager.register(recorder)
    testing_utils.run_compare_builder = recorder.record
    testing_reqs.clean_up_backends = lambda _, oldest, **__: [
        testing_reqs.BackendConfig("mlprogram", "fp32", max(oldest, ct.target.iOS17))
    ]


def pytest_collection_modifyitems(config, items):
    by_test = defaultdict(list)
    for item in items:
        if "eval" not in item.originalname and item.cls and not OTHER_CLASSES.match(item.cls.__name__):
            by_test[item.nodeid.partition("[")[0]].append(item)
    limit = config.getoption("per_test") or len(items)
    draw = random.Random(0).sample
    items[:] = [item for group in by_test.values() for item in draw(group, min(limit, len(group)))]


class Recorder:
    def __init__(self, folder, ops):
        self.folder = folder
        self.ops = ops
        self.cases = []
        self.test = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self.test = item.nodeid
        seed = zlib.crc32(item.nodeid.encode())
        np.random.seed(seed)
        if testing_reqs._HAS_TORCH:
            testing_reqs.torch.manual_seed(seed)

    def pytest_sessionfinish(self):
        (self.folder / "cases.json").write_text(json.dumps(self.cases))

    def record(
        self,
        build,
        input_placeholders,
        input_values=None,
        expected_output_types=None,
        expected_outputs=None,
        *_,
        backend,
        atol=1e-4,
        rtol=1e-5,
        **__,
    ):
        """Takes the arguments of Apple's run_compare_builder. Symbolic sizes become those of the inputs."""
        inputs = {name: np.asarray(input_values[name]) for name in input_placeholders}
        placeholders = {
            name: Builder.placeholder(shape=inputs[name].shape, dtype=placeholder.dtype)
            for name, placeholder in input_placeholders.items()
        }
        program = mil.Program()
        with Function(placeholders, opset_version=backend.opset_version) as function:
            function.set_outputs(as_list(build(**function.inputs)))
            program.add_function("main", function)
        ops = {op.op_type for op in function.operations} - {"const"}
        if expected_outputs is not None and ops <= self.ops:
            fp16 = any(var.dtype == types.fp16 for op in function.operations for var in op.outputs)
            name = str(len(self.cases))
            write(self.folder / f"{name}.mlpackage", program, backend.opset_version)
            np.savez(self.folder / f"{name}.npz", *inputs.values(), *as_list(expected_outputs))
            self.cases.append(
                {
                    "name": name,
                    "test": self.test,
                    "ops": sorted(ops),
                    "fp16": fp16,
                    "atol": atol,
                    "rtol": rtol,
                }
            )
        return SimpleNamespace(_mil_program=program)


def as_list(values):
    return list(values) if isinstance(values, list | tuple) else [values]


def write(path, program, target):
    for name in PASSES:
        PASS_REGISTRY[name](program)
    weights = (path / package.WEIGHT_FILE).parent
    weights.mkdir(parents=True, exist_ok=True)
    spec = serialise(program, str(weights), specification_version=int(target))
    (path / package.MODEL_FILE).write_bytes(spec.SerializeToString())
