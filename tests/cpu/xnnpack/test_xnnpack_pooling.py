import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, assert_placed, make_model, open_session


def test_a_nan_wins_a_max_pool():
    try:
        coreml.provider(backend="XNNPACK")
    except ValueError:
        pytest.skip("this build has no XNNPACK")
    model = make_model("""(float[1,16,8,8] x) => (y) {
        [pool] y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }""")
    x = np.random.default_rng(0).standard_normal((1, 16, 8, 8), np.float32)
    x[0, 3, 0, 0] = x[0, 5, 3, 3] = np.nan
    session = open_session(model, Backend="XNNPACK")
    assert_placed(session)
    assert_close(session.run(None, {"x": x})[0], x.reshape(1, 16, 4, 2, 4, 2).max(axis=(3, 5)))
    assert list(coreml.report(session).partitions[0].shapes[0].xnnpack_nodes) == ["pool"]
