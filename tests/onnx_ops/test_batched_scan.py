"""Scan of opset 8, whose tensors have a batch axis and whose entries may be shorter than the rest."""

import numpy as np
import pytest

from harness import make_feeds, make_model, open_whole
from harness.releases import takes_control_flow

pytestmark = takes_control_flow


def scan(lengths, directions=(0, 0)):
    return f"""(float[B,2] first, float[B,T,2] a, float[B,T] b, float[2] outer {", int64[B] n" * lengths})
        => (float[B,2] last, float[B,T,2] rows) {{
        last, rows = Scan<num_scan_inputs = 2, directions = {list(directions)}, body = step
            (float[2] state, float[2] p, float q) => (float[2] next, float[2] row) {{
                scaled = Mul(state, q)
                sum = Add(scaled, p)
                next = Tanh(sum)
                row = Add(next, outer)
            }}>({"n" if lengths else '""'}, first, a, b) }}"""


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (2, 5), (4, 2), (3, 4)])
def test_each_entry_is_scanned(check, batch, steps, lengths):
    rng = np.random.default_rng(batch)
    runs = [{"b": rng.standard_normal((batch, steps), np.float32)} for _ in range(3)]
    runs = [run | {"n": rng.integers(1, steps + 1, batch)} if lengths else run for run in runs]
    check(scan(lengths, rng.integers(0, 2, 2).tolist()), runs, opset=8)


def test_the_body_sees_neither_padding_nor_a_state_past_the_end(check):
    text = """(int32[2] start, int32[2,4] ids, float[3] table, int64[2] n) => (int32[2] end, float[2,4] y) {
        end, y = Scan<num_scan_inputs = 1, body = step (int32 at, int32 id) => (int32 next, float row) {
            next = Add(at, id)
            row = Gather(table, at)
        }>(n, start, ids) }"""
    check(text, {"start": [0, 1], "ids": [[1, 1, 1, 99], [50, 99, 99, 99]], "n": [3, 1]}, opset=8)


@pytest.mark.parametrize("length", [0, 4])
def test_a_length_out_of_range_is_an_error(length):
    model = make_model(scan(lengths=True), opset=8)
    with pytest.raises(Exception, match="last row of a sequence"):
        open_whole(model).run(None, make_feeds(model, {"n": [length]}))
