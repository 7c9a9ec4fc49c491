"""Choose each weight's precision by measuring the real kernels. `pipeline` reads from top to bottom."""

from deploykit.quantizer.pipeline import Layer, Outcome, quantize_model

__all__ = ["Layer", "Outcome", "quantize_model"]
