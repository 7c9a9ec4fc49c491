"""What a graph's values are known to be without running it: types, symbolic shapes and constant data."""

from deploykit.graph.facts.inference import Facts
from deploykit.graph.facts.operators import Unknown

__all__ = ["Facts", "Unknown"]
