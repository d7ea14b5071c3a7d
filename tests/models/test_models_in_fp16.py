"""Real models in fp16 on the Simulator, with nothing to hide a fault."""

import numpy as np
import pytest

from benchmarks.zoo import MODELS
from benchmarks.zoo.agreement import largest_error
from harness import assert_placed, open_reference, open_session
from harness.checking import STRICT


def both_results(name):
    path, feeds = MODELS[name].path(), MODELS[name].feeds()[-1]
    session = open_session(path, Backend="Simulator", Precision="Float16", **STRICT)
    assert_placed(session)
    actual, expected = (each.run(None, feeds)[0] for each in (session, open_reference(path)))
    assert 1e-5 < largest_error(actual, expected) < 5e-2, "it should be near, but not as near as fp32"
    return actual, expected, feeds


def test_minilm_keeps_its_embeddings():
    *states, feeds = both_results("minilm")
    ours, theirs = ((each * feeds["attention_mask"][..., None]).sum(axis=1) for each in states)
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() > 0.999


@pytest.mark.zoo
def test_resnet_keeps_its_top_class():
    actual, expected, _ = both_results("resnet50")
    np.testing.assert_array_equal(actual.argmax(axis=-1), expected.argmax(axis=-1))
