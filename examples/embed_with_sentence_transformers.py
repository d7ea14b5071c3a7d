"""Compares two sentences with sentence-transformers, and with Optimum, on which its ONNX back end is built.

python examples/embed_with_sentence_transformers.py "The boats are in." "The fleet has returned."
"""

import argparse
from typing import Any

from optimum.onnxruntime import ORTModelForFeatureExtraction
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

import onnxruntime_ep_coreml as coreml

MODEL = "Xenova/all-MiniLM-L6-v2"


def with_sentence_transformers(sentences: list[str]) -> Any:
    model = SentenceTransformer(
        MODEL, backend="onnx", device="cpu", model_kwargs={"file_name": "onnx/model.onnx"}
    )
    return model.encode(sentences, normalize_embeddings=True)


def with_optimum(sentences: list[str]) -> Any:
    model = ORTModelForFeatureExtraction.from_pretrained(MODEL, subfolder="onnx", file_name="model.onnx")
    tokens = AutoTokenizer.from_pretrained(MODEL)(sentences, padding=True, return_tensors="np")
    sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(axis=1)
    return sums / (sums**2).sum(axis=1, keepdims=True) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", nargs=2)
    sentences = parser.parse_args().sentences

    for embed in (with_sentence_transformers, with_optimum):
        with coreml.prefer() as preference:
            first, second = embed(sentences)
        print(
            f"{embed.__name__}: similarity {first @ second:.3f}\n{coreml.report(preference.sessions[-1])}\n"
        )


if __name__ == "__main__":
    main()
