"""An unchanged script and its workers run on the provider."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import onnx
import pytest

from harness.serving import Layer
from onnxruntime_ep_coreml.cli.app import dispatch
from onnxruntime_ep_coreml.launch.script import run_script

APPLICATION = """
    import multiprocessing, sys, time
    import numpy as np
    from onnxruntime import InferenceSession

    kept = []

    def work(runs):
        session = InferenceSession("modèle 1.onnx", providers=["CPUExecutionProvider"])
        for _ in range(runs):
            (y,) = session.run(None, {"x": np.ones((2, 16), np.float32)})
        return session, y

    def work_and_keep(runs):
        kept.append(work(runs))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(Layer().model, "modèle 1.onnx")

    def write_script(text, name="my app.py"):
        (tmp_path / name).write_text(textwrap.dedent(APPLICATION) + textwrap.dedent(text))
        return name

    return write_script


def runs_of(result):
    return [session.report["partitions"][0]["counts"]["runs"] for session in result.sessions]


def start_command(*arguments):
    main = "from onnxruntime_ep_coreml.cli import main; raise SystemExit(main())"
    command = [sys.executable, "-c", main, "run", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_workers_of_every_kind_are_switched_and_reported(write):
    script = write("""
        if __name__ == "__main__":
            work(3)
            for runs, method in enumerate(["fork", "spawn", "forkserver"], start=4):
                worker = multiprocessing.get_context(method).Process(target=work_and_keep, args=[runs])
                worker.start()
                worker.join()
            work_and_keep(7)
    """)
    result = run_script([script], {"precision": "fp32"})
    assert (result.exit_code, runs_of(result)) == (0, [3, 4, 5, 6, 7])
    assert len({session.process for session in result.sessions}) == 4
    for session in result.sessions:
        assert (session.model, session.final) == ("modèle 1.onnx", True)
        assert (session.report["options"], session.report["refusals"]) == ({"Precision": "Float32"}, [])


def test_a_worker_that_its_pool_kills_is_still_reported(write):
    script = write("""
        import os, signal
        work_and_keep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    result = run_script([script])
    assert (result.exit_code, runs_of(result)) == (128 + signal.SIGKILL, [1])
    assert "may have run more" in str(result)


def test_start_up_is_otherwise_as_usual(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("theirs = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = run_script(
        ["-c", "import sys, sitecustomize as s; print(s.theirs, 'onnxruntime' in sys.modules)"]
    )
    assert capfd.readouterr().out == "True False\n"
    assert "opened no ONNX Runtime session" in str(result)


def test_the_command_passes_on_arguments_output_and_exit_code(write):
    script = write("print(sys.argv[1:], round(float(work(2)[1].sum()), 2)); sys.exit(5)")
    process = start_command("--option", "Precision=Float32", script, "--option", "--help")
    output, errors = process.communicate(timeout=120)
    total = 2 * float(Layer().weight.sum(axis=0).clip(0).sum())
    assert (process.returncode, output) == (5, f"['--option', '--help'] {round(total, 2)}\n")
    assert "modèle 1.onnx, in process" in errors and "2 nodes: 2 runs" in errors


def test_the_command_runs_a_module_passes_on_a_stop_and_writes_json(write, tmp_path):
    write("work(1); print(flush=True); time.sleep(120)", "server.py")
    process = start_command("--json", "--report", "report.json", "-m", "server")
    process.stdout.readline()
    process.terminate()
    process.communicate(timeout=60)
    result = json.loads((tmp_path / "report.json").read_text())
    assert process.returncode == result["exit_code"] == 128 + signal.SIGTERM
    assert (result["version"], len(result["sessions"])) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--option", "Precision=Half", "my app.py"], 'Unknown value "Half"'),
        (["--report", "absent/report.txt", "my app.py"], "absent"),
        (["--report", "my app.py", "other.py"], "is a script"),
        (["missing.py"], "There is no script missing.py"),
        (["sh", "start.sh"], "sh is not a Python script"),
    ],
)
def test_a_mistake_is_one_line_before_the_script_starts(write, capfd, arguments, message):
    write("print('started')")
    assert dispatch(["run", *arguments]) == 2
    output, errors = capfd.readouterr()
    assert output == "" and message in errors and errors.count("\n") == 1
