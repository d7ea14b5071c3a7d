"""com.microsoft's ConvTransposeWithDynamicPads."""

import pytest

from harness import make_feeds, make_model, open_session

TRANSPOSED = "com.microsoft.ConvTransposeWithDynamicPads"


@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER"])
def test_dynamic_pads_count_unless_the_padding_is_same(check_node, auto_pad):
    attributes = {"auto_pad": auto_pad, "strides": [2, 1], "group": 2}
    check_node(TRANSPOSED, (2, 4, 3, 5), (4, 3, 3, 2), [1, 0, 2, 1], (6,), constants=[1, 3], **attributes)


def test_dynamic_pads_change_from_run_to_run(check):
    graph = f"""(float[1,2,5] x, float[2,3,3] w, int64[2] pads) => (float[1,3,?] y) {{
        y = {TRANSPOSED}<strides = [2], dilations = [2], output_padding = [1]>(x, w, pads) }}"""
    check(graph, [{"pads": pads} for pads in ([0, 0], [3, 1], [0, 6])])


@pytest.mark.parametrize(("pads", "message"), [([1], "not two for each"), ([0, -1], "out of range")])
def test_invalid_dynamic_pads_are_an_error(pads, message):
    model = make_model(
        f"(float[1,1,3] x, float[1,1,3] w, int64[N] p) => (float[1,1,?] y) {{ y = {TRANSPOSED}(x, w, p) }}"
    )
    with pytest.raises(Exception, match=message):
        open_session(model).run(None, make_feeds(model, {"p": pads}))
