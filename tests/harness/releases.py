"""What differs between the releases of ONNX Runtime that `make versions` tests on."""

import onnxruntime as ort
import pytest


def released_before(major, minor):
    """For forms that older releases get wrong themselves, so that their result is no reference."""
    return tuple(map(int, ort.__version__.split(".")[:2])) < (major, minor)


def newest_opset():
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return max(schema.since_version for schema in schemas if not schema.domain)


takes_control_flow = pytest.mark.skipif(
    released_before(1, 27), reason="this release gives a fused node none of the values that its bodies read"
)

needs_1_32 = pytest.mark.skipif(
    released_before(1, 32), reason="this release lacks the form, or computes it otherwise"
)
