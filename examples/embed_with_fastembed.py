"""Embeds each line of a text file with fastembed. The script does not know of the provider:

ort-coreml run examples/embed_with_fastembed.py README.md -o vectors.npy --parallel 2
"""

import argparse
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"
FILES = (
    "onnx/model.onnx",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
)


def load_model(pad: int | None = None) -> TextEmbedding:
    """With `pad`, lengths are rounded up to its multiples. The provider does not need that."""
    if all(known["model"] != MODEL for known in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), dim=384)
    paths = [Path(hf_hub_download(MODEL, file)) for file in FILES]
    model = TextEmbedding(MODEL, specific_model_path=str(paths[-1].parent))
    if pad:
        tokenizer = model.model.tokenizer
        tokenizer.enable_padding(**tokenizer.padding | {"pad_to_multiple_of": pad})
    return model


def read_lines(path: Path) -> list[str]:
    return [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("vectors.npy"))
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--parallel", type=int, help="the number of worker processes")
    parser.add_argument("--pad", type=int, help="round lengths up to a multiple of this")
    arguments = parser.parse_args()

    lines = read_lines(arguments.text)
    vectors = load_model(arguments.pad).embed(lines, arguments.batch_size, arguments.parallel)
    np.save(arguments.output, list(vectors))
    print(f"Wrote {len(lines)} vectors to {arguments.output}.")


if __name__ == "__main__":
    main()
