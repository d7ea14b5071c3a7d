"""Runs that are stopped inside a partition.

The model's first step writes a bound output, which tells that the run has begun. Its last step writes
another, which must never happen: the steps between take seconds.
"""

import threading
import time

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, make_model, open_session, run_python, session_options

STEPS = 300
CHAIN = "  ".join(f"h{i + 1} = MatMul(h{i}, x)" for i in range(STEPS))
MODEL = make_model(f"(float[N,N] x) => (float[N,N] h0, float[N,N] h{STEPS}) {{ h0 = Abs(x)  {CHAIN} }}")


class LongRun:
    def __init__(self, threads):
        self.session = open_session(MODEL, session_options(threads=threads))
        assert_placed(self.session)
        self.x = np.eye(1536, dtype=np.float32)
        self.first, self.last = np.zeros((2, *self.x.shape), np.float32)
        self.binding = self.session.io_binding()
        self.binding.bind_cpu_input("x", self.x)
        for name, array in (("h0", self.first), (f"h{STEPS}", self.last)):
            self.binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def run(self, once_begun, options=None):
        def wait():
            while not self.first[0, 0]:
                time.sleep(0.001)
            once_begun()

        threading.Thread(target=wait, daemon=True).start()
        self.session.run_with_iobinding(self.binding, options)

    def assert_stopped_and_usable(self):
        assert not self.last.any()
        small = np.eye(2, dtype=np.float32)
        np.testing.assert_array_equal(self.session.run(None, {"x": small})[1], small)
        assert coreml.report(self.session).partitions[0].counts.runs == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_terminate_stops_a_partition_that_has_begun(threads):
    long, options = LongRun(threads), ort.RunOptions()
    with pytest.raises(Exception, match="terminate flag"):
        long.run(lambda: setattr(options, "terminate", True), options)
    long.assert_stopped_and_usable()


def test_signals_stop_a_partition_only_if_their_handler_raises():
    output = run_python(f"""
        import os, runpy, signal, sys, time

        LongRun = runpy.run_path({__file__!r})["LongRun"]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(True))

        def send():
            os.kill(os.getpid(), signal.SIGUSR1)
            while not handled:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        for threads, profiler in [(1, None), (2, None), (2, lambda *_: None)]:
            long = LongRun(threads)
            handled.clear()
            sys.setprofile(profiler)
            try:
                long.run(send)
            except KeyboardInterrupt:
                assert sys.getprofile() is profiler
                long.assert_stopped_and_usable()
                print("interrupted")
    """)
    assert output.split() == ["interrupted"] * 3
