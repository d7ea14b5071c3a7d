"""Compares and times the provider beside ONNX Runtime."""
