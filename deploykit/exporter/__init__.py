"""Get a model in: from PyTorch or anyone's ONNX file to one simplified, checked ONNX model."""

from deploykit.exporter.opening import naming
from deploykit.exporter.pipeline import Export, normalize

__all__ = ["Export", "naming", "normalize"]
