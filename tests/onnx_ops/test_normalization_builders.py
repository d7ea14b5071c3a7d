import numpy as np
import pytest

VARIANCE = np.array([0.5, 1.0, 2.0])


@pytest.mark.parametrize(("shape", "opset"), [((2, 3), 9), ((2, 3, 4, 5), 7), ((2, 3, 2, 4, 5), 15)])
def test_batch_normalization(check_node, shape, opset):
    check_node("BatchNormalization", shape, (3,), (3,), (3,), VARIANCE, constants=(1, 2, 3, 4), opset=opset)


def test_batch_normalization_in_training_updates_its_statistics(check_node):
    check_node("BatchNormalization", (2, 3, 4), (3,), (3,), (3,), VARIANCE, outputs=3, training_mode=1)


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 3, 4, 5)], ids=str)
def test_instance_normalization(check_node, shape):
    check_node("InstanceNormalization", shape, (3,), (3,), constants=(1, 2), epsilon=0.01)


def test_group_normalization(check_node):
    check_node("GroupNormalization", (2, 6, 4, 5), (6,), (6,), constants=(1, 2), num_groups=2)


@pytest.mark.parametrize(
    ("axis", "scale", "bias"),
    [(-1, (5,), (5,)), (1, (4, 5), None), (1, (5,), (1, 5)), (-1, (2, 1, 5), (5,)), (-1, (5,), (2, 1, 5))],
)
@pytest.mark.parametrize("constants", [(), (1, 2)], ids=["computed", "constant"])
def test_layer_normalization(check_node, axis, scale, bias, constants):
    check_node("LayerNormalization", (2, 4, 5), scale, bias, constants=constants, axis=axis)


def test_layer_normalization_gives_its_statistics(check_node):
    check_node("LayerNormalization", (2, 4, 5), (4, 5), (4, 5), constants=(1, 2), outputs=3, axis=-2)


@pytest.mark.parametrize(("axis", "scale"), [(-1, (5,)), (1, (4, 5)), (-1, (2, 1, 5))])
def test_rms_normalization(check_node, axis, scale):
    check_node("RMSNormalization", (2, 4, 5), scale, constants=(1,), axis=axis, opset=23)


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_leaves_a_vector_of_zeros(check_node, p):
    check_node("LpNormalization", np.array([[3.0, 0.0], [-4.0, 0.0]]), axis=0, p=p)


@pytest.mark.parametrize("attributes", [{}, {"axes": [1, 3]}], ids=str)
def test_mean_variance_normalization(check_node, attributes):
    check_node("MeanVarianceNormalization", (2, 3, 4, 5), **attributes)


@pytest.mark.parametrize("shape", [(5,), (5, 3), (2, 3, 4), (2, 3, 2, 2, 4)])
@pytest.mark.parametrize("size", [1, 1e-8])
def test_mean_variance_normalization_of_any_rank_and_size(check, shape, size):
    x = np.float32(size * np.random.default_rng(0).standard_normal(shape))
    check("(float[] x) => (float[] y) { y = MeanVarianceNormalization(x) }", {"x": x})


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_local_response_normalization(check_node, beta):
    check_node("LRN", (2, 7, 3, 4), size=5, alpha=0.5, beta=beta, bias=2.0)
