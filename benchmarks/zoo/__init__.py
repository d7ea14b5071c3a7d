"""Real models with realistic inputs, for tests and benchmarks: `MODELS["minilm"].path()`.

Files are fetched or exported on first use into the user's cache folder, or the one in ORT_COREML_ZOO.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from benchmarks.zoo.models import MODELS, Model

__all__ = ["MODELS", "Model"]
