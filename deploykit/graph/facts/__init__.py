"""What a graph's values are known to be without running it: types, symbolic shapes and constant data."""

from deploykit.graph.facts.inference import Facts
from deploykit.graph.known import Unknown, fixed

__all__ = ["Facts", "Unknown", "fixed"]
