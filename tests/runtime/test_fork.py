from harness import run_python


def test_a_fork_while_another_thread_plans_new_shapes():
    """That thread holds the partition's lock nearly all the time."""
    output = run_python("""
        import itertools, os, signal, threading
        import numpy as np
        import harness

        chain = "  ".join(f"h{i + 1} = Softmax(h{i})" for i in range(2000))
        settings = harness.session_options(threads=1)
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False  # they have ONNX Runtime's locks
        session = harness.open_session(f"(float[A,B] h0) => (float[A,B] h2000) {{ {chain} }}", settings)
        harness.assert_placed(session)
        planned, done = threading.Semaphore(0), threading.Event()

        def plan():
            for rows in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
                planned.release()
                session.run(None, {"h0": np.zeros((rows, 0), np.float32)})
                session.run(None, {"h0": np.zeros((rows, 1), np.float32)})

        thread = threading.Thread(target=plan)
        thread.start()
        for _ in range(8):
            planned.acquire()
            if (child := os.fork()) == 0:
                signal.alarm(30)
                (y,) = session.run(None, {"h0": np.zeros((1, 4), np.float32)})
                os._exit(int((y != 0.25).any()))
            if status := os.waitpid(child, 0)[1]:
                break
        done.set()
        thread.join()
        print(status)
    """)
    assert output == "0"
