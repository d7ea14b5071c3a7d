"""The Core ML side: packages, their checks, and what runs them. Most modules here import coremltools."""

import logging
import sys

if sys.platform != "darwin":
    # Importing coremltools warns eight times that its library for macOS is missing.
    logging.getLogger("coremltools").addFilter(lambda record: "Failed to load _ML" not in str(record.msg))
