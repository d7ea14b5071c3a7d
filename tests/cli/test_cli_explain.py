"""`explain` and its page."""

from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

HOSTILE = "</script><img src=x onerror=alert(1)>{{7*7}}[bold]\x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.scripts = Counter(), set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        (self.scripts if self.cdata_elem else self.text).append(data.strip())


def test_json_has_partitions_and_refusals(cli, divided):
    result = cli("explain", divided, "--json").json
    assert len(result["partitions"]) == 2
    (refusal,) = result["refusals"]
    assert (refusal["node"], refusal["op_type"]) == ("find", "NonZero")
    assert refusal["reason"]


def test_it_needs_no_shapes_and_strict_asks_for_one_piece(cli, encoder, divided):
    assert cli("explain", encoder, "--strict").status == 0
    outcome = cli("explain", divided, "--strict")
    assert outcome.status == 1
    assert "waits for find (NonZero)" in outcome.out


def test_with_shapes_it_says_what_core_ml_refuses(cli, save):
    model = save(
        "(int64[N] x) => (int64[N] y) { [sum] y = Add(x, big) }", initializers={"big": np.array(2**40)}
    )
    outcome = cli("explain", model, "--shape", "4", "--strict")
    assert outcome.status == 1
    assert "sum: a constant operand of add is beyond int32" in outcome.out


def test_shapes_that_the_model_cannot_take_are_bad_input(cli, encoder):
    cli("explain", encoder, "--shape", "ids=1x4", "--shape", "mask=1x5").assert_error(2, "apply", "broadcast")


def test_a_partition_whose_shapes_the_data_decides_is_checked_by_a_run(cli, divided):
    later = cli("explain", divided, "--shape", "4x4", "--json").json["partitions"][1]
    assert later["core_ml"]["shapes"] == {"n": [2, 16]}


@pytest.mark.parametrize(("words", "heading"), [([], "nodes are"), (["--shape", "1x4"], "time goes")])
def test_the_page_counts_nodes_until_it_can_time_them(cli, encoder, words, heading):
    assert cli("explain", encoder, *words, "--html", "page.html").status == 0
    assert {f"Where the {heading}", "Partition 0", "project"} <= set(Page("page.html").text)


def test_names_stay_text(cli, divided):
    model = onnx.load(divided)
    for i, node in enumerate(model.graph.node):
        node.name = f"scope/{i}"  # as the slash in HOSTILE makes one
    onnx.save(model, divided)
    cli("explain", divided, "--html", "plain.html")
    for i, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{i}"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].input[1] = HOSTILE
    onnx.save(model, divided)
    spelled = HOSTILE.replace("\x1b", r"\x1b")
    for words in (["explain", divided, "--html", "hostile.html"], ["profile", divided], ["verify", divided]):
        out = cli(*words).out
        assert spelled in out
        assert "\x1b" not in out
    plain, hostile = Page("plain.html"), Page("hostile.html")
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert not {"src", "href"} & hostile.attributes
    assert f"{spelled}0" in hostile.text
    assert not any("<img src=x" in script or r"\u003cimg src=x" in script for script in hostile.scripts)


def test_the_page_lists_each_of_3000_nodes(cli, save):
    nodes = " ".join(f'["/block.{i // 100}/n{i}"] v{i + 1} = Sin(v{i})' for i in range(3000))
    cli("explain", save(f"(float[N] v0) => (float[N] v3000) {{ {nodes} }}"), "--html", "page.html")
    page = Page("page.html")
    assert page.tags["tr"] == 3001
    assert "/block.29/n2999" in page.text


def test_the_map_adds_up_scopes_and_needs_no_library(cli, save, tmp_path):
    nodes = '["/a/x/n"] p = Sin(v) ["/a/y/n"] q = Sin(p) ["/b/n"] r = Cos(q) [last] y = Tanh(r)'
    cli("explain", save(f"(float[N] v) => (float[N] y) {{ {nodes} }}"), "--html", "page.html")
    boxes = {"Model: 4 nodes", "Partition 0: 4 nodes", "a: 2 nodes", "x: 1 node", "b: 1 node", "Tanh: 1 node"}
    assert boxes <= set(Page("page.html").text)
    assert (tmp_path / "page.html").stat().st_size < 20_000
