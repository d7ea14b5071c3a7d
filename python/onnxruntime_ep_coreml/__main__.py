"""`python -m onnxruntime_ep_coreml` is `ort-coreml`."""

from onnxruntime_ep_coreml.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
