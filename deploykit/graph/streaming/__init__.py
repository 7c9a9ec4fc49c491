"""Run causal models a chunk of time at once: from call to call, or in tiles within one call."""

from deploykit.graph.streaming.stream import make_streaming
from deploykit.graph.streaming.tiles import tile_time

__all__ = ["make_streaming", "tile_time"]
