"""The arithmetic of padding, slices and reshapes, as ONNX defines it. Shape facts and the compiler both use this."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from deploykit.symbolic.dims import Dim, clamp, high, least, low, most, product


class SlidingWindow(NamedTuple):
    """How one axis is padded and then read. Padding below zero crops, so a slice is a window too."""

    before: Dim = 0
    after: Dim = 0
    span: int = 1
    step: int = 1

    def length(self, size: Dim) -> Dim:
        return (size + self.before + self.after - self.span + self.step) // self.step


class KernelAxis(NamedTuple):
    """One spatial axis of a convolution or a pool, as its attributes give it. `size` is always the input's."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False
    # Of a transposed convolution.
    output_padding: int = 0
    output_size: int | None = None

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_automatic(self) -> bool:
        """Whether its padding follows from a size."""
        return self.auto_pad.startswith("SAME") or bool(self.output_size)

    def padded(self, size: Dim) -> Self:
        """With automatic padding spelled out."""
        if not self.is_automatic:
            return self
        total = most(self.span - 1 - (size - 1) % self.stride, 0)
        rounded = total + int(self.auto_pad == "SAME_LOWER")
        before = low(rounded) // 2 if low(rounded) // 2 == high(rounded) // 2 else rounded // 2
        return self._replace(before=before, after=total - before)

    def window(self, size: Dim) -> SlidingWindow:
        padded = self.padded(size)
        if self.ceil_mode and self.auto_pad == "NOTSET" and self.stride > 1:
            # The last window may pass the padding, but it may not start in it.
            return SlidingWindow(
                self.before, least(self.after + self.stride - 1, self.span - 1), self.span, self.stride
            )
        return SlidingWindow(padded.before, padded.after, self.span, self.stride)

    def transposed(self, size: Dim) -> tuple[Dim, Dim]:
        """Where a transposed convolution's result starts among all its sums, and its length."""
        full = (size - 1) * self.stride + self.span + self.output_padding
        if not self.is_automatic:
            return self.before, full - self.before - self.after
        length = self.output_size or size * self.stride
        return most(full - length + (self.auto_pad != "SAME_UPPER"), 0) // 2, length


def slice_position(
    index: Dim, size: Dim, bottom: int, top: Dim, is_nonnegative: Callable[[Dim], bool] = lambda x: low(x) >= 0
) -> Dim:
    """A slice's start or end, counted from the front and clamped. `is_nonnegative` may know more than bounds do."""
    if not is_nonnegative(index):
        index += size if is_nonnegative(-index - 1) else size * clamp(-index, 0, 1)
    if not is_nonnegative(index - bottom):
        index = most(index, bottom)
    return index if is_nonnegative(top - index) else least(index, top)


def reshaped(shape: Sequence[Dim], target: Sequence[Dim], allowzero: bool = False) -> tuple[Dim, ...]:
    """A 0 in the target copies a size, and a -1 takes what is left. The sizes' products may yet differ."""
    if not allowzero:
        target = [shape[axis] if size == 0 and axis < len(shape) else size for axis, size in enumerate(target)]
    others = product(size for size in target if size != -1)
    return tuple(product(shape) // (others or 1) if size == -1 else size for size in target)
