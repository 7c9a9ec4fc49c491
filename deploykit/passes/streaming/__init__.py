"""Run models a chunk of time at once: from call to call, or in tiles within one call."""

from deploykit.passes.streaming.stream import make_streaming, start_states_afresh
from deploykit.passes.streaming.tiles import tile_time

__all__ = ["make_streaming", "start_states_afresh", "tile_time"]
