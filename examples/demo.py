"""Embeds a few sentences with MiniLM on the provider, beside ONNX Runtime's own CPU provider.

Without the Hugging Face hub it runs the SqueezeNet that ships in the onnx package instead.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import itertools
import statistics
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import onnxruntime_ep_coreml as coreml

Feeds = dict[str, NDArray[Any]]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at seven every morning.",
    "A boat departs from the port early each day.",
    "Knead the dough and let it rise for an hour.",
    "Bread needs time to prove before it is baked.",
]
TOLERANCE = 1e-4


def tokenize(tokenizer_file: str) -> Feeds:
    rows = Tokenizer.from_file(tokenizer_file).compile().encode_batch(SENTENCES, padding=Padding())
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def print_similarities(tokens: NDArray[Any], mask: NDArray[Any]) -> None:
    embeddings = (tokens * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("Cosine similarity")
    for i, (sentence, row) in enumerate(zip(SENTENCES, embeddings @ embeddings.T, strict=True), 1):
        print(f"  {i}", *(f"{value:5.2f}" for value in row), "", sentence)


def squeezenet() -> tuple[bytes, Feeds]:
    """The package holds only the architecture, so the weights and the image are seeded noise."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = constants[node.input[0]]
        weight = random.normal(0, (2 / shape[1:].prod()) ** 0.5, shape).astype(np.float32)
        value = onnx.numpy_helper.from_array(weight)
        node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=value))
    (image,) = (value.name for value in graph.input if value.name not in constants)
    return model.SerializeToString(), {image: random.random((1, 3, 224, 224), np.float32)}


def open_session(model: str | bytes, provider: object) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    # Otherwise the idle session's threads spin, and slow the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)


def median_times(sessions: list[ort.InferenceSession], feeds: Feeds) -> list[float]:
    """Milliseconds per run. The sessions take turns, so that they meet the same conditions."""
    runs = [partial(session.run, None, feeds) for session in sessions]
    rounds = [[timeit.repeat(run, number=1, repeat=10) for run in runs] for _ in range(5)]
    return [1e3 * statistics.median(itertools.chain(*times)) for times in zip(*rounds, strict=True)]


def main() -> None:
    model: str | bytes
    try:
        model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        feeds = tokenize(hf_hub_download(REPOSITORY, "tokenizer.json"))
        print(f"Model: {REPOSITORY}\n")
    except OSError as error:
        print(f"{REPOSITORY} could not be fetched from the Hugging Face hub ({type(error).__name__}).")
        print("Model: SqueezeNet from the onnx package, with random weights")
        model, feeds = squeezenet()

    ours, theirs = open_session(model, coreml.provider()), open_session(model, "CPUExecutionProvider")
    (result,), (expected,) = ours.run(None, feeds), theirs.run(None, feeds)
    if "attention_mask" in feeds:
        print_similarities(result, feeds["attention_mask"])
    our_time, their_time = median_times([ours, theirs], feeds)
    difference = np.abs(result - expected).max() / np.abs(expected).max()

    print(f"\n{coreml.report(ours)}\n")
    print(f"Agreement: within {difference:.1e} of ONNX Runtime's CPU result, relative to the largest output")
    print(f"Speed-up:  {their_time / our_time:.2f}× ({our_time:.2f} ms against {their_time:.2f} ms)")
    if not difference <= TOLERANCE:
        raise SystemExit(f"The results differ by more than {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
