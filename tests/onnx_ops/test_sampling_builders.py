import numpy as np
import pytest


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("edge", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_inside_and_outside_the_image(check_node, mode, edge, aligned):
    check_node("GridSample", (2, 19, 4, 5), (2, 3, 6, 2), mode=mode, padding_mode=edge, align_corners=aligned)


def test_grid_sample_of_a_volume(check_node):
    check_node("GridSample", (2, 1, 3, 4, 5), (2, 2, 3, 4, 3))


def test_grid_sample_with_the_names_of_opset_16(check_node):
    check_node("GridSample", (1, 2, 4, 5), (1, 3, 6, 2), mode="bilinear", opset=16)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [[2, 1, 4, 5], [2, 1, 3, 4, 5]], ids=str)
def test_affine_grid(check_node, size, aligned):
    check_node("AffineGrid", (2, len(size) - 2, len(size) - 1), size, align_corners=aligned)


@pytest.mark.parametrize("mapping", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(check_node, mode, mapping):
    boxes = np.array([[0, 0, 15, 11], [3.3, 2.2, 4, 3], [-7, 5, 25, 19]])
    attributes = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scale": 0.5}
    inputs = (2, 3, 6, 8), boxes, np.array([1, 0, 1])
    check_node("RoiAlign", *inputs, mode=mode, coordinate_transformation_mode=mapping, opset=16, **attributes)


def test_deform_conv(check_node):
    inputs = (2, 4, 6, 7), (6, 2, 2, 3), (2, 24, 4, 4), (6,), (2, 12, 4, 4)
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check_node("DeformConv", *inputs, constants=(1, 3), **attributes)
