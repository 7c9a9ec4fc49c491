"""Choose each weight's precision by measuring the real kernels. `pipeline` reads from top to bottom."""

from deploykit.quantizer.pipeline import ChosenPrecision, Outcome, quantize_model, quantize_unmeasured

__all__ = ["ChosenPrecision", "Outcome", "quantize_model", "quantize_unmeasured"]
