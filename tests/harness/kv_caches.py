"""Runs a model whose past and present caches are one buffer, beside ONNX Runtime."""

import onnxruntime as ort

from harness.checking import assert_close
from harness.sessions import assert_placed, open_reference, open_session


def run_shared(session, feeds, caches):
    """Runs with each cache as both `name` and `new_name`, and returns the other outputs."""
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in caches.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"new_{name}", value)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def compare(model, runs, caches, backend, tolerance=2e-5, in_use=None, reference=None):
    """`in_use(feeds)` gives the rows of the caches that are specified after a run, if not all are."""
    session = open_session(model, backend=backend)
    assert_placed(session)
    reference = open_reference(reference or model)
    ours, theirs = ({name: array.copy() for name, array in caches.items()} for _ in range(2))
    for feeds in runs:
        actual, expected = run_shared(session, feeds, ours), run_shared(reference, feeds, theirs)
        queries = feeds["valid"].min() if "valid" in feeds else None
        assert_close(actual[:, :queries], expected[:, :queries], rtol=tolerance, atol=tolerance)
        rows = in_use(feeds) if in_use else None
        for name in caches:
            assert_close(
                ours[name][..., :rows, :], theirs[name][..., :rows, :], rtol=tolerance, atol=tolerance
            )
