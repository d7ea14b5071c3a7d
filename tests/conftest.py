import os
import platform
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest

pytest.register_assert_rewrite("harness")

import harness
from harness.checking import BACKENDS, CHOSEN_BACKENDS, role_of
from harness.mac import simulate
from onnxruntime_ep_coreml.coreml.cache.folder import Cache
from onnxruntime_ep_coreml.coreml.settings import why_no_core_ml


def pytest_configure(config):
    """ORT_COREML_TEST_STAND_IN=1 makes the stand-in the host's Core ML, in child processes too."""
    if os.getenv("ORT_COREML_TEST_STAND_IN") == "1":
        folder, patch = tempfile.TemporaryDirectory(prefix="ort-coreml-mac-"), pytest.MonkeyPatch()
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(patch.undo)
        simulate(Path(folder.name), patch)
    if "CoreML" in CHOSEN_BACKENDS and (cause := why_no_core_ml()):
        raise pytest.UsageError(f"ORT_COREML_TEST_BACKEND=CoreML, but {cause}.")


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
        roles = {role_of(each) for each in backends or BACKENDS}
        backends = [each for each in CHOSEN_BACKENDS if role_of(each) in roles]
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
    """Makes Backend=CoreML work, over a stand-in for Apple's library.

    It compiles in this process, as a bundled application does, unless the test deletes `sys.frozen`.
    """
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    return simulate(tmp_path_factory.mktemp("mac"), monkeypatch)


@pytest.fixture
def off_a_mac(monkeypatch):
    """Makes this process one without Core ML, whatever the host."""
    monkeypatch.setattr(platform, "mac_ver", lambda: ("", ("", "", ""), ""))
