"""When programs are compiled, and what runs do meanwhile."""

import contextlib
import gc
import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.serving import Layer, finish_script, program, programs, start_script
from onnxruntime_ep_coreml import CoreMLWarning, report, wait_for_compiles
from onnxruntime_ep_coreml.coreml.device import compiler
from onnxruntime_ep_coreml.coreml.process.scheduler import Job, Scheduler
from onnxruntime_ep_coreml.coreml.serving import policy

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")

FIXED, FREE = Layer(rows=2), Layer()
LOADED = 4
ROOM = "70 MiB"  # for that many small programs


@pytest.fixture
def in_child(mac, monkeypatch):
    monkeypatch.delattr(sys, "frozen")


def expect_compiles_to_take(monkeypatch, seconds):
    monkeypatch.setattr(policy, "COMPILE_SECONDS", seconds)
    monkeypatch.setattr(policy, "COMPILE_SECONDS_PER_OP", 0)


@contextlib.contextmanager
def slow_compiler(mac):
    mac.spoil("compile", "hang")
    try:
        yield
    finally:
        mac.mend("compile")


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_cold_shape_stays_on_the_cpu_without_a_warning(mac, monkeypatch):
    expect_compiles_to_take(monkeypatch, 1e9)
    session = FREE.open()
    for rows in range(1, 30):
        FREE.assert_right(session, rows)
    assert wait_for_compiles(session, 0) and mac.calls("compile") == []
    assert all("not run long enough" in next(iter(each.fallbacks)) for each in programs(session).values())


def test_a_hot_shape_is_compiled_and_then_serves_the_next_sessions_first_run(mac, monkeypatch):
    expect_compiles_to_take(monkeypatch, 1e-9)
    session = FREE.open()
    FREE.assert_right(session)
    assert wait_for_compiles(session)
    FREE.assert_right(session)
    assert (program(session).runs, sum(program(session).fallbacks.values())) == (1, 1)

    expect_compiles_to_take(monkeypatch, 1e9)
    session = FREE.open()
    FREE.assert_right(session)
    status = program(session)
    assert (status.cached, status.runs, status.fallbacks, len(mac.calls("compile"))) == (True, 1, {}, 1)


def test_heat_adds_up_over_sessions(mac, monkeypatch):
    class Clock:
        """Each run on the CPU takes one second."""

        perf_counter = map(float, range(10**6)).__next__

    expect_compiles_to_take(monkeypatch, 2.5)
    monkeypatch.setattr("onnxruntime_ep_coreml.coreml.serving.shape.time", Clock)
    compiles = []
    for _ in range(3):
        session = FREE.open()
        FREE.assert_right(session)
        wait_for_compiles(session)
        compiles.append(len(mac.calls("compile")))
        del session
        gc.collect()
    assert compiles == [0, 0, 1]


def test_runs_continue_during_a_slow_compile_in_another_process(mac, in_child):
    with slow_compiler(mac):
        session = FIXED.open(compile_mode="Background")
        mac.wait_for("compile")
        for _ in range(5):
            FIXED.assert_right(session)
        assert not wait_for_compiles(session, timeout=0.01)
        assert program(session).state == "compiling"
        child = mac.calls("compile")[0]["pid"]
        os.kill(child, signal.SIGINT)  # as Ctrl-C in a terminal does
    assert wait_for_compiles(session)
    FIXED.assert_right(session)
    assert (program(session).runs, program(session).fallbacks) == (1, {"its program was still compiling": 5})
    result = report(session)
    assert (result.core_ml_share, result.partitions[0].shapes[0].backend) == (1 / 6, "CoreML and CPU")
    assert "The CPU back end served 5 runs: its program was still compiling" in str(result)
    assert [load["pid"] for load in mac.calls("load")] == [child, os.getpid()]


@pytest.mark.parametrize(
    ("step", "fault", "cause"),
    [
        ("compile", "fail", "compiling failed: Failed to compile the model"),
        ("compile", "abort", "ended with signal 6.*MLIR pass manager failed"),
        ("load", "abort", "ended with signal 6"),
        ("predict", "abort", "ended with signal 6"),
    ],
)
def test_a_failed_compile_leaves_the_run_right_and_nothing_behind(
    mac, in_child, empty_cache, tmp_path, monkeypatch, step, fault, cause
):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    mac.spoil(step, fault)
    for _ in range(2):
        with pytest.warns(CoreMLWarning, match=cause) as caught:
            session = FIXED.open()
            FIXED.assert_right(session)
        status = program(session)
        assert (len(caught), status.state, status.fallbacks) == (1, "failed", {status.cause: 1})
    assert len(mac.calls("compile")) == 1, "the second session should know of the failure"
    assert empty_cache.size() == 0 and next(os.walk(tempfile.tempdir))[1:] == ([], [])


def test_a_compiler_that_never_ends_is_stopped(mac, in_child, monkeypatch):
    monkeypatch.setattr(compiler, "_TIME_LIMIT", 0.2)
    with slow_compiler(mac), pytest.warns(CoreMLWarning, match="did not finish"):
        FIXED.assert_right(FIXED.open())


def test_a_background_failure_warns_on_the_callers_thread(mac):
    mac.spoil("load", "fail")
    with pytest.warns(CoreMLWarning, match="Failed to load"):
        session = FIXED.open(compile_mode="Background")
        assert wait_for_compiles(session)
    FIXED.assert_right(session)


def test_a_session_dropped_during_a_compile_still_fills_the_cache(mac):
    with slow_compiler(mac):
        session = FREE.open(compile_mode="Background")
        FREE.assert_right(session, 2)
        FREE.assert_right(session, 3)
        mac.wait_for("compile")
        del session
        gc.collect()
    session = FREE.open(compile_mode="Background")
    FREE.assert_right(session, 4)
    assert wait_for_compiles(session)
    FREE.assert_right(session, 2)
    assert programs(session)[2, 16].cached
    assert len(mac.calls("compile")) == 2, "the dropped session's queued compile should not run"


def test_the_interpreter_exits_during_a_compile(mac, empty_cache, tmp_path):
    script = """
        from harness.mac import Mac
        from harness.serving import Layer

        layer = Layer()
        session = layer.open(compile_mode="Background")
        layer.assert_right(session, 2)
        layer.assert_right(session, 3)
        Mac().wait_for("compile")
    """
    with slow_compiler(mac):
        output = finish_script(start_script(tmp_path, script))
        assert_gone(mac.calls("compile")[0]["pid"])
    assert "Traceback" not in output and empty_cache.size() == 0


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, "KeyboardInterrupt()"), (signal.SIGTERM, "SystemExit(3)")]
)
def test_a_signal_stops_a_blocking_compile_and_the_session_goes_on(mac, tmp_path, number, raised):
    script = """
        import signal, sys
        from harness.mac import Mac
        from harness.serving import Layer, program

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        layer = Layer()
        session = layer.open(compile_mode="Blocking")
        try:
            layer.assert_right(session)
        except BaseException as error:
            print(repr(error))
        Mac().mend("compile")
        layer.assert_right(session)
        print("served", program(session).runs)
    """
    mac.spoil("compile", "hang")
    process = start_script(tmp_path, script)
    mac.wait_for("compile")
    process.send_signal(number)
    assert finish_script(process).endswith(f"{raised}\nserved 1\n")
    assert_gone(mac.calls("compile")[0]["pid"])


def test_a_forked_worker_runs_on_the_cpu(mac, tmp_path):
    script = """
        import os, sys
        from harness import open_session, session_options
        from harness.serving import Layer

        sys.frozen = True
        layer = Layer(rows=2)
        session = open_session(layer.model, session_options(threads=1), backend="CoreML")
        layer.assert_right(session)
        if os.fork() == 0:
            layer.assert_right(session)
            layer.assert_right(open_session(layer.model, session_options(threads=1), backend="CoreML"))
            os._exit(0)
        assert os.wait()[1] == 0
        layer.assert_right(session)
    """
    process = start_script(tmp_path, script)
    assert "start workers with spawn" in finish_script(process)
    assert [call["pid"] for call in mac.calls("predict")] == [process.pid] * 2


def test_a_forked_worker_frees_no_model(mac, tmp_path):
    script = """
        import os, sys
        from harness import open_session, session_options
        from harness.mac import Mac
        from harness.serving import Layer
        from mac_stand_in import _MLModelProxy

        sys.frozen = True
        session = open_session(Layer(rows=2).model, session_options(threads=1), backend="CoreML")
        _MLModelProxy.__del__ = lambda _: Mac().perform("free")
        child = os.fork()
        del session
        if child == 0:
            os._exit(0)
        assert os.wait()[1] == 0
    """
    process = start_script(tmp_path, script)
    finish_script(process)
    assert [call["pid"] for call in mac.calls("free")] == [process.pid]


def test_runs_go_on_where_no_thread_can_start(mac, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("onnxruntime_ep_coreml.coreml.serving.program.scheduler", scheduler := Scheduler())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    session = FREE.open(compile_mode="Background")
    with pytest.warns(CoreMLWarning, match="can't start new thread"):
        FREE.assert_right(session)
    assert program(session).state == "failed"
    assert scheduler._current is None, "Python would wait for it at exit"


def test_a_job_that_raises_does_not_hold_up_the_rest(caplog):
    scheduler, go, done = Scheduler(), threading.Event(), []
    scheduler.submit(Job(done, lambda: 0, lambda: go.wait() / 0))
    scheduler.submit(Job(done, lambda: 0, lambda: done.append(True)))
    go.set()
    assert scheduler.wait(done, 10) and done and "ZeroDivisionError" in caplog.text


def test_a_program_unloaded_and_evicted_while_it_runs_finishes(mac, empty_cache):
    session = FREE.open(
        compile_mode="Blocking", model_cache_max_bytes=1, max_loaded_bytes=ROOM, size_classes=False
    )
    FREE.assert_right(session, 1)
    with ThreadPoolExecutor(LOADED + 1) as pool:
        mac.spoil("predict", "hang")
        runs = []
        for rows in range(1, LOADED + 2):
            runs.append(pool.submit(FREE.assert_right, session, rows))
            mac.wait_for("predict", rows + 1)
        state, entries = programs(session)[1, 16].state, len(empty_cache.entries())
        mac.mend("predict")
        for run in runs:
            run.result()
    assert (state, entries) == ("cold", LOADED + 1)
    assert programs(session)[1, 16].runs == 2


@pytest.mark.parametrize("mode", ["Blocking", "Background", "Auto"])
def test_threads_with_more_shapes_than_stay_loaded(mac, monkeypatch, mode):
    expect_compiles_to_take(monkeypatch, 1e-9)
    session = FREE.open(compile_mode=mode, model_cache_max_bytes=1, max_loaded_bytes=ROOM, size_classes=False)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            list(pool.map(lambda i: FREE.assert_right(session, 1 + i * i % 13), range(40)))
            assert wait_for_compiles(session)
    statuses = programs(session).values()
    assert sum(each.runs + sum(each.fallbacks.values()) for each in statuses) == 80
    assert 0 < sum(each.state == "loaded" for each in statuses) <= LOADED
    assert any(each.runs for each in statuses) and not any(each.cause for each in statuses)


def test_the_hottest_job_goes_first():
    scheduler, go, order = Scheduler(), threading.Event(), []
    scheduler.submit(Job(order, lambda: 0, go.wait))
    for heat in (1, 3, 2):
        scheduler.submit(Job(order, lambda heat=heat: heat, lambda heat=heat: order.append(heat)))
    go.set()
    assert scheduler.wait(order, None) and order == [3, 2, 1]
