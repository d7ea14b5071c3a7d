"""Only strings, optionals, `ai.onnx.ml` and sizes that the data decide have no builder."""

from conformance.kernel_registry import NO_BUILDER, refused_types, without_builder
from harness.releases import released_before


def is_promised(name):
    """A later release may add to the other domains at any time."""
    return "." not in name or released_before(1, 33)


def test_every_other_operator_is_taken():
    assert not list(filter(is_promised, without_builder()[NO_BUILDER]))


def test_every_type_that_has_a_kernel_is_taken():
    assert not {reason: dict(left) for reason, left in refused_types().items() if any(map(is_promised, left))}
