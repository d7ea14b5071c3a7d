"""A Core ML execution provider for stock ONNX Runtime.

import onnxruntime as ort
import onnxruntime_ep_coreml as coreml

session = ort.InferenceSession("model.onnx", providers=[coreml.provider()])
print(coreml.report(session))
"""

from ._explain import Explanation, explain
from ._export import Export, export
from ._options import ProviderOptions
from ._precompile import CompiledProgram, precompile
from ._prefer import Preference, prefer
from ._registration import get_ep_name, get_library_path, provider, register
from ._report import Report, report
from ._session import wait_for_compiles
from .coreml.status import CoreMLWarning

__all__ = [
    "CompiledProgram",
    "CoreMLWarning",
    "Explanation",
    "Export",
    "Preference",
    "ProviderOptions",
    "Report",
    "explain",
    "export",
    "get_ep_name",
    "get_library_path",
    "precompile",
    "prefer",
    "provider",
    "register",
    "report",
    "wait_for_compiles",
]
