"""The parts of coremltools that work on every system: its formats and its op definitions.

They are imported here without the warnings that coremltools logs about its Mac-only library, and about the
versions of frameworks that it could convert from.
"""

import logging


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


logging.getLogger("coremltools").addFilter(_is_error)
try:
    from coremltools import target
    from coremltools.converters.mil.mil import types
    from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry
    from coremltools.libmilstoragepython import _BlobStorageReader as BlobReader
    from coremltools.libmilstoragepython import _BlobStorageWriter as BlobWriter
    from coremltools.libmodelpackage import ModelPackage
    from coremltools.proto import FeatureTypes_pb2, MIL_pb2, Model_pb2
except ModuleNotFoundError as error:
    raise RuntimeError(
        f"Core ML packages need coremltools with its compiled libraries, but {error.name} is missing. That "
        "happens where coremltools has no wheel for this Python or platform. Backend=CPU works without it."
    ) from error
finally:
    logging.getLogger("coremltools").removeFilter(_is_error)

__all__ = [
    "BlobReader",
    "BlobWriter",
    "FeatureTypes_pb2",
    "MIL_pb2",
    "ModelPackage",
    "Model_pb2",
    "SSAOpRegistry",
    "target",
    "types",
]
