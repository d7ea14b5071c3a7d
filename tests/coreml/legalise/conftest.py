"""Runs a model through the Simulator and reads back the package that was written for it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from onnxruntime_ep_coreml.coreml.package.reader import Function, read_package


@dataclass
class Legalised:
    outputs: list
    function: Function

    def ops(self, kind):
        return [op for op in self.function.operations if op.kind == kind]

    def dtypes(self, kind):
        """The type that each op of this kind gives."""
        return [op.outputs[0].dtype for op in self.ops(kind)]

    def param(self, op, name):
        return self.function.array(op.inputs[name][0])

    @property
    def kinds(self):
        return [op.kind for op in self.function.operations]

    @property
    def is_guarded(self):
        return len(self.function.outputs) > len(self.outputs)


@pytest.fixture(params=["macOS14", "macOS15"])
def target(request):
    return request.param


@pytest.fixture
def legalise(check, target, tmp_path):
    def run(model, feeds=None, *, fp16=False, **arguments):
        cache = tempfile.mkdtemp(dir=tmp_path)
        options = {"Target": target, "ModelCacheDirectory": cache}
        if fp16:
            options["Precision"] = "Float16"
            arguments = {"rtol": 1e-2, "atol": 1e-2} | arguments
        outputs = check(model, feeds, options=options, backends=["Simulator"], **arguments)
        (package,) = Path(cache).rglob("*.mlpackage")
        return Legalised(outputs, read_package(package).function())

    return run
