import numpy as np
import pytest

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("width", [3, 16, 37])
def test_resizing_rows_of_any_width_and_single_elements(check, mode, width):
    check(
        f'(float[1,2,9,{width}] x) => (float[1,2,?,?] y) {{ y = Resize<mode="{mode}">(x, , scales) }}',
        initializers={"scales": np.array([1, 1, 0.6, 1.7], np.float32)},
        backends=["CPU"],
    )
