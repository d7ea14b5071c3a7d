"""Exports the zoo's PyTorch models: `python torch_exports.py NAME OUTPUT.onnx`.

It runs as a script, so that torch can live in an environment of its own.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers


def export(module: Any, inputs: dict[str, Any], outputs: list[str], path: str, **options: Any) -> None:
    options = {"dynamo": False, "opset_version": 17, **options}
    arguments = tuple(inputs.values())
    with torch.no_grad():
        torch.onnx.export(
            module.eval(), arguments, path, input_names=list(inputs), output_names=outputs, **options
        )


def resnet50(path: str) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    axes = {"pixel_values": {0: "batch"}, "logits": {0: "batch"}}
    export(model, {"pixel_values": torch.zeros(1, 3, 224, 224)}, ["logits"], path, dynamic_axes=axes)


def vit(path: str) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(
        model,
        {"pixel_values": torch.zeros(2, 3, 224, 224)},
        ["logits"],
        path,
        dynamo=True,
        opset_version=None,
        external_data=False,
        dynamic_shapes=({0: "batch"},),
    )


def whisper_encoder(path: str) -> None:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    axes = {"input_features": {0: "batch"}, "last_hidden_state": {0: "batch"}}
    export(
        model, {"input_features": torch.zeros(1, 80, 3000)}, ["last_hidden_state"], path, dynamic_axes=axes
    )


class CachedDecoder(torch.nn.Module):
    """A language model whose key-value cache is flat inputs and outputs, as Optimum exports it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, *past: Any) -> tuple[Any, ...]:
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.model(
            input_ids, past_key_values=cache, attention_mask=attention_mask, position_ids=position_ids
        )
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def gpt2(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    slots = [f"{layer}.{part}" for layer in range(model.config.n_layer) for part in ("key", "value")]
    past = [f"past_key_values.{slot}" for slot in slots]
    present = [f"present.{slot}" for slot in slots]
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.ones(2, 3, dtype=torch.int64),
        **{name: torch.zeros(2, 12, 5, 64) for name in past},
    }
    axes = {
        **{name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids", "logits")},
        "attention_mask": {0: "batch", 1: "total"},
        **{name: {0: "batch", 2: "past"} for name in past},
        **{name: {0: "batch", 2: "total"} for name in present},
    }
    export(CachedDecoder(model), inputs, ["logits", *present], path, dynamic_axes=axes)


EXPORTS: dict[str, Callable[[str], None]] = {
    "resnet50": resnet50,
    "vit": vit,
    "whisper-encoder": whisper_encoder,
    "gpt2": gpt2,
}

if __name__ == "__main__":
    EXPORTS[sys.argv[1]](sys.argv[2])
