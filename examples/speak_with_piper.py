"""Speaks a text with Piper, which chooses its own providers.

python examples/speak_with_piper.py "Hello from the provider." -o hello.wav
"""

import argparse
import wave
from pathlib import Path

from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

import onnxruntime_ep_coreml as coreml

VOICES = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def speak(text: str, output: Path, config: SynthesisConfig | None = None) -> None:
    voice = PiperVoice.load(hf_hub_download(VOICES, VOICE), hf_hub_download(VOICES, f"{VOICE}.json"))
    with wave.open(str(output), "wb") as file:
        voice.synthesize_wav(text, file, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    arguments = parser.parse_args()

    with coreml.prefer() as preference:
        speak(arguments.text, arguments.output)
    print(f"Wrote {arguments.output}.\n\n{coreml.report(preference.sessions[0])}")


if __name__ == "__main__":
    main()
