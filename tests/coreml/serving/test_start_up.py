"""How a fresh process on a Mac finds Core ML: what it imports and when, and what it says if there is none."""

import sys

import pytest

import onnxruntime_ep_coreml as coreml
from harness import open_session
from harness.serving import Layer, finish_script, program, start_script

LAYER = Layer()


def test_choosing_core_ml_does_not_import_coremltools(mac, tmp_path):
    script = """
        import sys
        import onnxruntime_ep_coreml as coreml
        from harness.serving import Layer

        coreml.provider(backend="CoreML")
        coreml.prefer().cancel()
        layer = Layer()
        session = layer.open()
        layer.assert_right(session)
        print(coreml.report(session).backend, "coremltools" in sys.modules)
    """
    assert finish_script(start_script(tmp_path, script)) == "CoreML False\n"


@pytest.mark.parametrize(("mode", "rows"), [("Background", 2), ("Auto", "N")])
def test_the_cpu_serves_while_coremltools_is_imported(tmp_path, empty_cache, mode, rows):
    """The program is in the cache, so the import is all that stands between it and the first run."""
    script = f"""
        import threading
        import onnxruntime_ep_coreml as coreml
        from harness.processes import pause_import
        from harness.serving import Layer, program

        def wait():
            assert threading.current_thread() is not threading.main_thread()
            assert opened.wait(120)

        opened = threading.Event()
        pause_import("coremltools.converters", wait)
        layer = Layer({rows!r})
        session = layer.open(backend="Simulator", compile_mode={mode!r})
        for _ in range(3):
            layer.assert_right(session)
        opened.set()
        coreml.wait_for_compiles(session)
        layer.assert_right(session)
        print(program(session).cached, program(session).runs, program(session).fallbacks)
    """
    Layer(rows).assert_right(Layer(rows).open(backend="Simulator", compile_mode="Blocking"))
    assert finish_script(start_script(tmp_path, script)) == "True 1 {'its program was still compiling': 3}\n"


@pytest.fixture(params=["built from source", "absent"])
def cause(request, mac, tmp_path, monkeypatch):
    """Spoils the installation of coremltools, and gives the words that must name the fault."""
    if request.param == "absent":
        monkeypatch.setitem(sys.modules, "coremltools", None)
        return "coremltools is not installed"
    monkeypatch.setattr(sys.modules["coremltools"].__spec__, "submodule_search_locations", [str(tmp_path)])
    return rf"coremltools lacks its native parts .* no wheel for Python 3\.{sys.version_info.minor}"


def test_auto_says_once_why_it_cannot_use_core_ml(cause):
    with pytest.warns(coreml.CoreMLWarning, match=cause) as caught:
        session = LAYER.open()
        LAYER.assert_right(session)
    assert (len(caught), coreml.report(session).backend) == (1, "CPU")
    assert list(coreml.report(session).warnings) == [str(caught[0].message)]


def test_naming_core_ml_gives_the_same_cause(cause):
    with pytest.raises(ValueError, match=f"Backend=CoreML .*{cause}"):
        coreml.provider(backend="CoreML")


@pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")
def test_naming_the_cpu_back_end_is_silent(cause):
    LAYER.assert_right(LAYER.open(backend="CPU"))


@pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")
def test_off_a_mac_auto_is_silent(off_a_mac):
    assert coreml.report(open_session(LAYER.model, backend="Auto")).backend == "CPU"


def test_a_library_that_does_not_load_gives_its_own_error(mac, monkeypatch):
    monkeypatch.delattr(sys, "frozen")
    mac.spoil("link", "fail")
    with pytest.warns(coreml.CoreMLWarning, match="Failed to link") as caught:
        session = LAYER.open(compile_mode="Blocking")
        LAYER.assert_right(session)
    assert (len(caught), program(session).state) == (1, "failed")
