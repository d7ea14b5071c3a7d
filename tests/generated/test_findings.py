"""What generated graphs have found."""

import numpy as np


def test_ties_in_a_quantised_convolution_fall_as_in_onnx_runtime(check):
    graph = """(uint8[1,17,11,6] x) => (uint8[] y) <float s = {0.125}, uint8 z = {127}, int8 wz = {2}> {
        y = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, s, wz, s, z)
    }"""
    random = np.random.default_rng(0)
    x = random.integers(110, 144, (1, 17, 11, 6), np.uint8)
    weight = random.integers(-9, 10, (2, 17, 3, 3), np.int8)
    check(graph, {"x": x}, initializers={"w": weight})
