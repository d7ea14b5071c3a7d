import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest

pytest.register_assert_rewrite("harness")

import harness
from harness.checking import BACKENDS
from harness.mac import simulate
from onnxruntime_ep_coreml.coreml.cache import Cache

# ORT_COREML_TEST_BACKEND=CPU or Simulator runs the operator tests on that back end alone.
CHOSEN_BACKENDS = (
    [os.environ["ORT_COREML_TEST_BACKEND"]] if os.getenv("ORT_COREML_TEST_BACKEND") else BACKENDS
)


def pytest_generate_tests(metafunc):
    """A test that takes `backend` runs once for each."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in mark.args[0] for mark in marks):
        metafunc.parametrize("backend", CHOSEN_BACKENDS)


@pytest.fixture(scope="session", autouse=True)
def private_model_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_COREML_CACHE_DIR", str(tmp_path_factory.mktemp("model-cache")))
        yield


@pytest.fixture(scope="session")
def check():
    """`harness.check`, on the back ends that the environment allows."""

    def check_on_chosen(model, feeds=None, *, backends=BACKENDS, **arguments):
        backends = [each for each in backends or BACKENDS if each in CHOSEN_BACKENDS]
        if not backends:
            pytest.skip("it is for another back end")
        return harness.check(model, feeds, backends=backends, **arguments)

    return check_on_chosen


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The default cache, for a test that looks into it."""
    monkeypatch.setenv("ORT_COREML_CACHE_DIR", str(tmp_path / "cache"))
    return Cache()


@pytest.fixture
def mac(tmp_path_factory, monkeypatch, empty_cache):
    """Makes Backend=CoreML work, over a stand-in for Apple's library."""
    return simulate(tmp_path_factory.mktemp("mac"), monkeypatch)
