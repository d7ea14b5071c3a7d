import json

import numpy as np

import onnxruntime_ep_coreml as coreml
from harness import open_session

MODEL = "(int64[N] x) => (int64[N] y) { y = Add(x, x) }"


def test_runs_are_counted_by_partition_and_shape(backend):
    session = open_session(MODEL, Backend=backend, CPUFallback=0)
    assert "not run yet" in str(coreml.report(session))
    for length in (2, 2, 5):
        session.run(None, {"x": np.arange(length)})
    report = coreml.report(session)
    (partition,) = report.partitions
    shapes = [(shape.inputs["x"], shape.counts.runs, shape.backend) for shape in partition.shapes]
    assert shapes == [((5,), 1, backend), ((2,), 2, backend)]
    assert 0 < 3 * partition.counts.fastest_seconds <= partition.counts.seconds
    assert f"x[2] on {backend}: 2 runs" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["partitions"][0]["counts"]["runs"] == 3


def test_a_fallback_shows_in_the_share_with_its_cause(recwarn):
    session = open_session(MODEL, Backend="Simulator", CompileMode="Blocking")
    for value in (1, 2, 3, 2**40):
        assert session.run(None, {"x": np.int64([value])})[0] == 2 * value
    report = coreml.report(session)
    assert (report.core_ml_share, report.partitions[0].shapes[0].backend) == (0.75, "Simulator and CPU")
    (cause,) = report.partitions[0].shapes[0].program.fallbacks
    assert "int32" in cause
    assert f"The CPU back end served 1 run: {cause}" in str(report)


def test_many_shapes_print_briefly():
    session = open_session(MODEL)
    for length in range(50):
        session.run(None, {"x": np.arange(length)})
    assert str(coreml.report(session)).endswith("and 42 other shapes")
