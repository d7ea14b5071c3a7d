"""How time and memory grow when a batch, a sequence, an image or a graph is ten times as large."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

from benchmarks.engines import open_ours
from benchmarks.footprint import in_new_process, resident_bytes
from benchmarks.new_shapes import step_after, text_of_length
from benchmarks.timing import take_turns
from benchmarks.zoo import MODELS, inputs
from benchmarks.zoo.inputs import Feed
from onnxruntime_ep_coreml._tools.profile import profile

Case = tuple[Path | bytes, Feed]


@dataclass(frozen=True)
class Growth:
    """The larger case over the usual one."""

    what: str
    arithmetic: float
    time: float
    memory: float


def chain(nodes: int) -> Case:
    layer = "p{0} = MatMul(x{0}, w) t{0} = Tanh(p{0}) s{0} = Add(t{0}, x{0}) x{1} = Softmax(s{0})"
    body = " ".join(layer.format(i, i + 1) for i in range(nodes // 4))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> chain (float[N,64] x0, float[64,64] w) '
        f"=> (float[N,64] x{nodes // 4}) {{ {body} }}"
    )
    ones = np.ones((64, 64), np.float32)
    return model.SerializeToString(), {"x0": ones, "w": ones / 64}


def cases() -> Iterator[tuple[str, Case, Case]]:
    def both(name: str, usual: Feed, larger: Feed) -> tuple[Case, Case]:
        return (MODELS[name].path(), usual), (MODELS[name].path(), larger)

    text, photo, step = (MODELS[name].feeds()[0] for name in ("minilm", "resnet50", "gpt2"))
    photos = {name: array.repeat(10, 0) for name, array in photo.items()}
    poster = {"x": inputs.planes(inputs.page(2016, 2016, inputs.SENTENCES * 3, 36))}
    yield "MiniLM, batch 1 to 10", *both("minilm", text, text_of_length(text, 128, 10))
    yield "ResNet-50, batch 1 to 10", *both("resnet50", photo, photos)
    yield "MiniLM, 51 to 510 tokens", *both("minilm", text_of_length(text, 51), text_of_length(text, 510))
    yield "GPT-2, a cache of 64 to 640 tokens", *both("gpt2", step, step_after(step, 640))
    yield "OCR detection, 640² to 2016² pixels", *both("ocr-det", MODELS["ocr-det"].feeds()[0], poster)
    yield "A chain of 2,000 to 20,000 nodes", chain(2_000), chain(20_000)


def memory_of(case: Case, threads: int) -> int:
    before = resident_bytes()
    session = open_ours(case[0], threads)
    session.run(None, case[1])
    return resident_bytes() - before


def measure(threads: int) -> Iterator[Growth]:
    for what, *pair in cases():
        memory = [in_new_process(memory_of, case, threads) for case in pair]
        opened = [(open_ours(model, threads), feed) for model, feed in pair]
        flops = [sum(step.flops for step in profile(*each)) for each in opened]
        calls = {str(i): partial(session.run, None, feed) for i, (session, feed) in enumerate(opened)}
        seconds = take_turns(calls, 1.5)
        yield Growth(what, flops[1] / flops[0], seconds["1"] / seconds["0"], memory[1] / memory[0])
