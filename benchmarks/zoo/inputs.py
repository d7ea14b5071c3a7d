"""Realistic, repeatable inputs: tokenised prose, rendered pages, phonemes and synthesised speech."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

from benchmarks.zoo.sources import cached, from_hub

Array = NDArray[Any]
Feed = dict[str, Array]

MINILM = "Xenova/all-MiniLM-L6-v2"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SENTENCES = (
    "The ferry leaves the harbour at seven every morning.",
    "Passengers who miss it can take the coastal train, which is slower but stops in every village.",
    "In winter the crossing is often cancelled.",
    "Storms arrive from the west with little warning, and the old pier offers no shelter to a waiting crowd.",
    "Last year the council voted to build a bridge, although nobody could agree on how to pay for it.",
    "Fishermen worry that its pillars will change the currents and silt up the channel.",
    "Shop owners expect twice as many visitors.",
    "The engineers have measured the sea bed three times and promise a final report before the spring.",
    "Until then the timetable stays as it has been for forty years.",
)
# "The ferry leaves the harbor at seven every morning." and "Hello there.", as the speech models spell them.
PHONEMES = ("ðə fˈɛɹi lˈiːvz ðə hˈɑːɹbɚ æt sˈɛvən ˈɛvɹi mˈɔːɹnɪŋ.", "həlˈoʊ ðˈɛɹ.")


def hub_file(repository: str, file: str) -> Path:
    return cached(f"{repository.split('/')[1]}.{Path(file).name}", from_hub(repository, file))


def tokenizer(repository: str) -> CompiledTokenizer:
    return Tokenizer.from_file(str(hub_file(repository, "tokenizer.json"))).compile()


def encode(texts: list[str], limit: int = 128) -> Feed:
    """MiniLM's inputs for a batch of texts, cut to `limit` tokens and padded to the longest."""
    rows = tokenizer(MINILM).encode_batch(texts, padding=Padding(), truncation=Truncation(limit))
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def minilm() -> list[Feed]:
    prose = [" ".join(SENTENCES)]
    return [encode(prose, 128), encode(prose, 33), encode(prose, 7), encode(list(SENTENCES[:4]))]


def gpt2(model: Path) -> list[Feed]:
    """One step after 64 tokens with their real cache, then that prompt itself with an empty cache."""
    ids = np.array([tokenizer("distilbert/distilgpt2").encode(" ".join(SENTENCES)).ids], np.int64)
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    past = [value.name for value in session.get_inputs() if value.name.startswith("past")]

    def step(start: int, stop: int, cache: list[Array]) -> Feed:
        return {
            "input_ids": ids[:, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop, dtype=np.int64)[None],
            **dict(zip(past, cache, strict=True)),
        }

    prompt = step(0, 64, [np.zeros((1, 12, 0, 64), np.float32)] * len(past))
    return [step(64, 65, session.run(None, prompt)[1:]), prompt]


def planes(*images: Image.Image) -> Array:
    """A batch of channels-first images with values from -1 to 1."""
    return np.ascontiguousarray(np.array(images, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1)


def scene(seed: int) -> Image.Image:
    """Overlapping coloured discs of all sizes, whose statistics are close to a photograph's."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (448, 448), "gray")
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(200, 4, 400):
        draw.circle(tuple(random.uniform(0, 448, 2)), radius, tuple(random.integers(20, 236, 3).tolist()))
    return image.reduce(2)


def photos() -> list[Feed]:
    return [{"pixel_values": planes(scene(0))}, {"pixel_values": planes(scene(1), scene(2))}]


def page(width: int, height: int, lines: tuple[str, ...], size: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "ivory")
    ImageDraw.Draw(image).text((8, 8), "\n".join(lines), "black", ImageFont.load_default(size), spacing=size)
    return image


def pages() -> list[Feed]:
    return [{"x": planes(page(640, 640, SENTENCES, 28))}, {"x": planes(page(480, 224, SENTENCES, 18))}]


def text_lines() -> list[Feed]:
    batch = planes(*(page(480, 48, (line,), 28) for line in SENTENCES[:3]))
    return [{"x": planes(page(320, 48, SENTENCES[:1], 28))}, {"x": batch}]


def piper() -> list[Feed]:
    """The noise scales, first and last of `scales`, are 0 so that runs can be compared."""
    table = json.loads(hub_file(PIPER, PIPER_VOICE + ".json").read_bytes())["phoneme_id_map"]
    rows = [[table[symbol][0] for symbol in "_".join(f"^{text}$")] for text in PHONEMES]
    return [
        {
            "input": np.array([row], np.int64),
            "input_lengths": np.array([len(row)], np.int64),
            "scales": np.array([0, 1, 0], np.float32),
        }
        for row in rows
    ]


def kokoro() -> list[Feed]:
    """The style is a seeded vector of a voice's magnitude, so no voice file is needed."""
    table = json.loads(hub_file(KOKORO, "tokenizer.json").read_bytes())["model"]["vocab"]
    style = np.random.default_rng(2).normal(0, 0.15, (1, 256)).astype(np.float32)
    rows = [[table[symbol] for symbol in f"${text}$"] for text in PHONEMES]
    speed = np.ones(1, np.float32)
    return [{"input_ids": np.array([row], np.int64), "style": style, "speed": speed} for row in rows]


@functools.cache
def speech(rate: int) -> Array:
    """A sentence spoken by Piper on ONNX Runtime's CPU provider."""

    def speak(path: Path) -> None:
        model = cached("piper.onnx", from_hub(PIPER, PIPER_VOICE))
        session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
        np.save(path, session.run(None, piper()[0])[0].ravel())

    wave = np.load(cached("speech.npy", speak))
    return np.fft.irfft(np.fft.rfft(wave), len(wave) * rate // 22050).astype(np.float32)


def silero() -> list[Feed]:
    """32 ms of speech with its context at each rate, since the rate selects the branch of an If."""
    return [
        {
            "input": speech(rate)[None, rate // 2 :][:, :samples],
            "state": np.zeros((2, 1, 128), np.float32),
            "sr": np.array(rate, np.int64),
        }
        for rate, samples in ((16000, 576), (8000, 288))
    ]


def power_spectra(wave: Array, size: int, hop: int) -> Array:
    frames = np.lib.stride_tricks.sliding_window_view(wave.ravel(), size)[::hop]
    return np.square(np.abs(np.fft.rfft(frames * np.hanning(size))))


def whisper() -> list[Feed]:
    """Thirty seconds of speech as 80 log-mel bands, scaled as Whisper scales them."""
    power = power_spectra(np.resize(speech(16000), 3000 * 160 + 240), 400, 160)
    edges = np.geomspace(700, 8700, 82) - 700
    hertz = np.linspace(0, 8000, 201)
    bands = [np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(80)]
    mel = np.log10(np.maximum(np.array(bands) @ power.T, 1e-10))
    return [{"input_features": ((np.maximum(mel, mel.max() - 8) + 4) / 4)[None].astype(np.float32)}]
