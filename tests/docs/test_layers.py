"""The check that includes point one way, on small trees with one wrong line."""

import pytest

from tools import layers


def faults(root, path, line):
    (root / path).parent.mkdir(parents=True)
    (root / path).write_text(f"// A file.\n{line}\n")
    return list(layers.faults(root))


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("mil/fold.cc", "cpu/plan.h"),
        ("onnx/ops/a.cc", "placement/worth.h"),
        ("coreml/range.h", "onnx/graph.h"),
        ("bindings/module.cc", "plugin/api.h"),
        ("cpu/plan.cc", "runtime/session.h"),
        ("cpu/machine/isa.cc", "cpu/kernels/simd.h"),
        ("cpu/kernels/gemm.h", "cpu/step.h"),
        ("cpu/steps/tensor/a.cc", "cpu/passes/passes.h"),
        ("mil/ops/a.cc", "../../cpu/plan.h"),
    ],
)
def test_an_include_of_a_higher_or_unrelated_part_is_named(tmp_path, source, header):
    (fault,) = faults(tmp_path, f"csrc/{source}", f'#include "{header}"')
    assert fault.startswith(f"csrc/{source}:2: ") and header in fault


@pytest.mark.parametrize("header", ['"plugin/api.h"', '"mil/types.h"', '"cpu/machine/isa.h"', "<sys/mman.h>"])
def test_all_that_is_below_may_be_included(tmp_path, header):
    assert not faults(tmp_path, "csrc/plugin/api.cc", f"#include {header}")


@pytest.mark.parametrize("source", ["utils/a.h", "cpu/utils.h"])
def test_a_new_part_needs_a_place(tmp_path, source):
    (fault,) = faults(tmp_path, f"csrc/{source}", "")
    assert "add utils to the table" in fault


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("from onnxruntime_ep_coreml import _core", 0),
        ("from onnxruntime_ep_coreml import _core, provider", 1),
        ("    import onnxruntime_ep_coreml as coreml", 1),
    ],
)
def test_only_the_core_comes_from_the_package_itself(tmp_path, line, count):
    assert len(faults(tmp_path, "python/onnxruntime_ep_coreml/coreml/status.py", line)) == count
