import numpy as np
import pytest

MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
IMAGE = (2, 3, 7, 10)


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_scales(check_node, mode, mapping):
    check_node("Resize", IMAGE, None, [1, 1, 2.3, 0.65], mode=mode, coordinate_transformation_mode=mapping)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("mapping", ["half_pixel", "asymmetric"])
def test_nearest_breaks_ties_as_asked(check_node, mapping, rounding):
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": mapping}
    check_node("Resize", IMAGE, None, None, [2, 3, 14, 5], **attributes)


@pytest.mark.parametrize(
    ("shape", "scales"),
    [((2, 3, 5), [1, 1, 30.0]), (IMAGE, [1, 1, 2.0, 3]), ((1, 2, 3, 4, 5), [1, 1, 2.0, 2, 2])],
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_whole_factors_on_one_to_three_axes(check_node, mode, shape, scales):
    check_node("Resize", shape, None, scales, mode=mode)


@pytest.mark.parametrize("sizes", [[2, 3, 4, 3], [2, 1, 1, 4], [2, 3, 6, 24], [2, 3, 5, 6]])
@pytest.mark.parametrize("mapping", ["half_pixel", "asymmetric"])
def test_nearest_shrinks_by_whole_factors(check_node, mapping, sizes):
    check_node("Resize", (2, 3, 12, 12), None, None, sizes, coordinate_transformation_mode=mapping)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_antialias(check_node, mode, exclude_outside):
    check_node(
        "Resize", IMAGE, None, None, [2, 3, 9, 3], mode=mode, antialias=1, exclude_outside=exclude_outside
    )


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_sizes_keep_the_aspect_ratio(check_node, policy):
    check_node(
        "Resize", IMAGE, None, None, [6, 12], axes=[3, 2], keep_aspect_ratio_policy=policy, mode="linear"
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_extrapolates(check_node, mode):
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check_node(
        "Resize", IMAGE, [0, 0, 0.2, -0.2, 1, 1, 1.3, 0.9], None, [2, 3, 5, 6], mode=mode, **attributes
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_forms_before_opset_11(check_node, mode):
    check_node("Resize", IMAGE, [1, 1, 0.6, 1.7], mode=mode, opset=10)
    check_node("Upsample", IMAGE, [1, 1, 2.0, 1.5], mode=mode, opset=9)
    check_node("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], mode=mode, opset=7)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_image_of_bytes(check_node, mode):
    x = np.random.default_rng(0).integers(0, 256, IMAGE, np.uint8)
    check_node("Resize", x, None, [1, 1, 2.0, 2], mode=mode)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize("mapping", ["half_pixel", "align_corners"])
@pytest.mark.parametrize(
    "scales",
    [[1, 1, 1.7, 3], [1, 1, 1, 0.7], [1, 1.7, 3, 1], [3, 1.3], [1, 1, 1.5, 3, 0.7], [1.4, 1, 3]],
    ids=str,
)
def test_linear_results_are_truncated_to_the_same_integers(check_node, dtype, mapping, scales):
    # Few levels make flat areas, where the exact result is an integer and the last bit decides.
    levels = np.array([3, 127, 255 if dtype is np.uint8 else -100], dtype)
    x = np.random.default_rng(0).choice(levels, (2, 3, 5, 7, 9)[-len(scales) :], p=[0.1, 0.7, 0.2])
    check_node("Resize", x, None, scales, mode="linear", coordinate_transformation_mode=mapping)


def test_scales_fed_at_run_time(check_node):
    check_node("Resize", IMAGE, None, np.array([1, 1, 1.5, 2]), mode="linear")


@pytest.mark.parametrize("seed", range(12))
def test_antialiased_integers_are_rounded_as_in_onnx_runtime(check_node, seed):
    rng = np.random.default_rng(seed)
    dtype = [np.uint8, np.int32, np.int8][seed % 3]
    rank, axes = [(4, [2, 3]), (4, [1, 2]), (2, [0, 1]), (3, [0, 1, 2])][seed % 4]
    shape = [rng.integers(5, 30) if axis in axes else 2 for axis in range(rank)]
    sizes = [int(rng.integers(2, 20)) if axis in axes else 2 for axis in range(rank)]
    check_node(
        "Resize",
        rng.integers(-(10**5), 10**5, shape).astype(dtype),
        None,
        None,
        sizes,
        antialias=1,
        mode="linear" if rank == 3 else rng.choice(["linear", "cubic"]),
        exclude_outside=rng.integers(2),
        coordinate_transformation_mode=rng.choice(["half_pixel", "asymmetric", "align_corners"]),
    )
