import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, assert_placed, make_model, open_session, run_python

WIDTH = 64
TABLE, WEIGHT = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH)).astype(np.float32) / 4
MODEL = make_model(
    "(int64[N] i) => (float[N,64] y) { x = Gather(table, i)  h = MatMul(x, w)  y = Tanh(h) }",
    initializers={"table": TABLE, "w": WEIGHT},
)
EXPECTED = np.tanh(TABLE @ WEIGHT)


def run_and_compare(session, length):
    ids = np.random.default_rng(length).integers(0, WIDTH, length)
    assert_close(session.run(None, {"i": ids})[0], EXPECTED[ids])


def on_threads(work, count=8):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        work(index)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))


def test_eight_threads_with_changing_shapes_evict_each_others_plans():
    session = open_session(MODEL)

    def work(index):
        for length in np.random.default_rng(index).integers(0, 600, 80):
            run_and_compare(session, length)
        coreml.report(session)

    on_threads(work)
    (partition,) = coreml.report(session).partitions
    assert partition.counts.runs == 8 * 80
    assert partition.evicted_shapes > 0


def test_eight_threads_share_a_few_programs(backend):
    session = open_session(MODEL, Backend=backend, CPUFallback=0)
    on_threads(lambda index: [run_and_compare(session, 1 + (index + i) % 3) for i in range(12)])
    report = coreml.report(session)
    assert [shape.counts.runs for shape in report.partitions[0].shapes] == [32] * 3
    assert report.core_ml_share == (backend != "CPU")


def test_one_threads_errors_do_not_reach_the_others():
    session = open_session(MODEL)
    assert_placed(session)

    def work(index):
        for _ in range(30):
            if index % 2:
                run_and_compare(session, 200)
                continue
            with pytest.raises(Exception, match=str(1000 + index)):
                session.run(None, {"i": np.full(200, 1000 + index)})

    on_threads(work)


def test_many_sessions_open_run_and_close_at_once(backend):
    def work(index):
        for _ in range(3):
            session = open_session(MODEL, Backend=backend, CPUFallback=0)
            run_and_compare(session, 1 + index % 2)
            assert [partition.counts.runs for partition in coreml.report(session).partitions] == [1]

    on_threads(work)


def work_in_a_new_process():
    session = open_session(MODEL)
    assert_placed(session)
    run_and_compare(session, 300)


def test_a_spawned_worker():
    worker = multiprocessing.get_context("spawn").Process(target=work_in_a_new_process)
    worker.start()
    worker.join(120)
    assert worker.exitcode == 0


def test_forked_workers_use_the_parents_session_and_draw_their_own_noise(backend):
    output = run_python(f"""
        import multiprocessing, runpy, harness

        tests = runpy.run_path({__file__!r})
        session = harness.open_session(tests["MODEL"], Backend={backend!r}, CompileMode="Blocking")
        harness.assert_placed(session)
        random = harness.open_session("() => (float[4] y) {{ y = RandomNormal<shape = [4]>() }}")
        tests["run_and_compare"](session, 300)

        def work(length):
            for each in (300, length):
                tests["run_and_compare"](session, each)
            return random.run(None, dict())[0].tobytes()

        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(len(set(pool.map(work, [301, 302], chunksize=1))))
    """)
    assert output == "2"


def test_ctrl_c_arrives_and_spares_the_session(backend):
    output = run_python(f"""
        import os, runpy, signal, threading, harness

        signal.signal(signal.SIGINT, signal.default_int_handler)
        tests = runpy.run_path({__file__!r})
        session = harness.open_session(tests["MODEL"], Backend={backend!r}, CPUFallback=0)
        harness.assert_placed(session)
        tests["run_and_compare"](session, 2000)
        feeds = dict(i=tests["np"].zeros(2000, "int64"))
        for delay in range(5):
            try:
                threading.Timer(0.01 + delay / 1000, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    session.run(None, feeds)
            except KeyboardInterrupt:
                tests["run_and_compare"](session, 2000)
                print("interrupted")
    """)
    assert output.split() == ["interrupted"] * 5
