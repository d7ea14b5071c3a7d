"""A forked child keeps away from Core ML, and waits for no lock that its parent's threads held."""

import sys

import pytest

from harness.serving import finish_script, start_script


@pytest.mark.parametrize("before_the_fork", ["", "import onnxruntime_ep_coreml as c; c.provider()"])
def test_a_worker_forked_before_any_session_runs_on_the_cpu(mac, tmp_path, before_the_fork):
    script = f"""
        import os
        {before_the_fork}
        if os.fork() == 0:
            from harness.serving import Layer

            layer = Layer(rows=2)
            layer.assert_right(layer.open())
        else:
            assert os.wait()[1] == 0
    """
    assert finish_script(start_script(tmp_path, script)).count("start workers with spawn") == 1
    assert mac.calls("import") == mac.calls("load") == []


@pytest.mark.skipif(sys.platform != "darwin", reason="it asks the kernel of macOS")
def test_the_kernel_tells_a_fork_from_an_exec(tmp_path):
    script = """
        import os
        from onnxruntime_ep_coreml.coreml.process.forks import is_forked

        if os.fork() != 0:
            os.wait()
        print(is_forked())
    """
    assert finish_script(start_script(tmp_path, script)).split() == ["True", "False"]


# The child is killed if it hangs. `go` is set as the fork begins, whether or not the fork then waits.
PROLOGUE = """
        import os, signal, sys, threading, warnings
        import onnxruntime_ep_coreml as coreml
        from harness import open_session, session_options
        from harness.serving import Layer, program

        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        held, go = threading.Event(), threading.Event()

        def hold():
            held.set()
            go.wait()

        def in_child(work):
            assert held.wait(120)
            os.register_at_fork(before=go.set)
            sys.setswitchinterval(60)  # the holder goes on only if this thread waits
            if os.fork() == 0:
                signal.alarm(60)
                work()
                os._exit(0)
            assert os.wait()[1] == 0
"""


def test_a_fork_while_coremltools_is_imported_in_the_background(tmp_path, empty_cache):
    script = """
        from harness.processes import pause_import

        def serve(rows, mode):
            session = open_session(
                layer.model, session_options(threads=1), backend="Simulator", compile_mode=mode
            )
            layer.assert_right(session, rows)
            return session

        pause_import("coremltools.converters", hold)
        layer = Layer()
        session = serve(2, "Background")
        in_child(lambda: print(program(serve(3, "Blocking")).runs, flush=True))
    """
    assert finish_script(start_script(tmp_path, PROLOGUE + script)) == "1\n"


@pytest.mark.parametrize("lock", ["_provider.prefer._wrapping", "_provider.registration._lock"])
def test_a_fork_while_another_thread_prefers_or_registers(tmp_path, lock):
    script = f"""
        def work():
            with coreml.{lock}:
                hold()

        threading.Thread(target=work).start()
        in_child(coreml.prefer)
    """
    assert finish_script(start_script(tmp_path, PROLOGUE + script)) == ""


@pytest.mark.parametrize("ending", ["go.set()", "os._exit(0)"])
@pytest.mark.parametrize("lock", ["unless_kept", "writing"])
def test_a_child_does_not_keep_the_caches_locks(tmp_path, lock, ending):
    """The parent lets go of the lock, or dies with it."""
    script = f"""
        import os, signal, sys, threading, warnings
        from pathlib import Path
        from onnxruntime_ep_coreml.coreml.cache import storage

        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        folder, held, go = Path(sys.argv[1]), threading.Event(), threading.Event()

        def work():
            with storage.{lock}(folder):
                held.set()
                go.wait()

        threading.Thread(target=work).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(20)
            kept = storage.keep(folder)
            with storage.writing(folder):
                print("locked", flush=True)
            os._exit(0)
        {ending}
    """
    assert finish_script(start_script(tmp_path, script, tmp_path)) == "locked\n"
