"""Exact rewrites of an ONNX model."""
