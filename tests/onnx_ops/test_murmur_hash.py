"""com.microsoft's MurmurHash3."""

import numpy as np
import pytest

from harness import open_session, placement


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("int32", "i4"), ("uint32", "u4"), ("float", "f4"), ("int64", "i8"), ("uint64", "u8"), ("double", "f8")],
)
def test_murmur_hash_of_random_bits(check, name, dtype):
    graph = f"""({name}[N,2] x) => (uint32[N,2] y, int32[N,2] z) {{
        y = com.microsoft.MurmurHash3(x)
        z = com.microsoft.MurmurHash3<positive = 0, seed = -7>(x) }}"""
    keys = np.frombuffer(np.random.default_rng(0).bytes(800), dtype).reshape(-1, 2)
    check(graph, [{"x": keys}, {"x": keys[:0]}], backends=["CPU"], partitions=None)


def test_murmur_hash_of_strings_stays():
    session = open_session("(string[2] x) => (uint32[2] y) { y = com.microsoft.MurmurHash3(x) }")
    assert placement(session).left == ["MurmurHash3"]
