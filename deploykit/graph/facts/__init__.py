"""What a graph's values are known to be without running it: types, symbolic shapes and constant data."""

from deploykit.graph.facts.fact import Unknown, fixed
from deploykit.graph.facts.inference import Facts

__all__ = ["Facts", "Unknown", "fixed"]
