"""How much is computed at a time. Larger tiles load the weights less often, and smaller ones need less memory."""

from __future__ import annotations

from dataclasses import dataclass

STAGED_PER_ROW = 340  # floats: the default tiling stages 64 kB at a time
CACHED_PER_FRAME = 512  # floats: the default tiling's largest tensor takes 400 kB, so that two fit a core's own cache


@dataclass(frozen=True)
class Tiling:
    """Both numbers are even, so that the two-step sweep goes on from one tile to the next."""

    rows: int = 48  # that a product multiplies by one panel of weights. 48 is a multiple of each register tile's height
    frames: int = 192  # that pass through a stack of layers, or that a convolution computes from one patch of its input

    @property
    def staged(self) -> int:
        """How many activations may be gathered for a product that cannot read them where they lie."""
        return self.rows * STAGED_PER_ROW

    def frames_of(self, size: int) -> int:
        """How many frames of `size` floats pass through a stack at a time. Too few would load the weights too often."""
        return min(max(self.frames * CACHED_PER_FRAME // size // 2 * 2, self.rows // 6 * 2, 2), self.frames)

    def halved(self) -> Tiling | None:
        """The next smaller one, if there is one."""
        if self.frames > self.rows:
            return Tiling(self.rows, max(_half(self.frames), self.rows))
        return Tiling(_half(self.rows), _half(self.rows)) if self.rows > 2 else None


DEFAULT_TILING = Tiling()


def _half(count: int) -> int:
    return max(count // 4 * 2, 2)
