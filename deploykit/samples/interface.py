"""The form of a model's samples, and how one sample becomes calls."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.samples.batch_axis import fits, with_batch_axis
from deploykit.samples.text import Text
from deploykit.support.units import shape_text

Arrays = dict[str, np.ndarray]
KINDS = {"f": "floats", "i": "integers", "u": "integers", "b": "booleans"}
_MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    takes_nan: bool = False  # as the mark of a missing reading


@dataclass(frozen=True)
class Interface:
    """Inputs and outputs leave the state out."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    states: tuple[str, ...]
    # Dynamic dimension -> its least and largest value, where one is known.
    bounds: Mapping[str, tuple[int, int | None]]
    stream: str | None
    sample_rate: int | None = None
    # A streamed decoder's output that counts each call's tokens. Its other outputs are [1, tokens].
    token_count: str | None = None
    least_length: int = 1  # of a whole stream
    text: Text = field(default_factory=Text)
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of a table, by the input that reads them

    @classmethod
    def of_compiled(cls, signature: Any, stream: str | None) -> Self:
        """From the compiler's signature or an artifact's manifest, whose limits and output shapes are exact."""
        inputs, outputs = (
            tuple(Tensor(tensor.name, tensor.dtype, tuple(tensor.shape), tensor.takes_nan) for tensor in tensors)
            for tensors in (signature.inputs, signature.outputs)
        )
        bounds = {size.name: (size.least, size.limit) for size in signature.sizes}
        states = tuple(state.name for state in signature.states)
        stated = signature.sample_rate, signature.token_count, signature.least_length
        return cls(inputs, outputs, states, bounds, stream, *stated, signature.text or Text(), signature.columns or {})

    @property
    def stacks_calls(self) -> bool:
        """Whether a sample's arrays have one more leading axis, for the calls."""
        return bool(self.states) and not self.stream

    @property
    def flushes(self) -> bool:
        """Whether a stream ends with an empty chunk, which returns the frames that it still owes."""
        return self.stream is not None and self.bounds[self.stream][0] == 0

    def in_chunks(self, frames: int | None) -> Self:
        """With another limit for a stream's calls. None stands for the whole sequence."""
        limit = {self.stream: (self.bounds[self.stream][0], frames)} if self.stream else {}
        return replace(self, bounds={**self.bounds, **limit})

    def checked(self, arrays: Arrays) -> Arrays:
        """The inputs among `arrays`, in the model's own types."""
        if missing := [tensor.name for tensor in self.inputs if tensor.name not in arrays]:
            raise DeploykitError(
                f"it has no array named {missing[0]!r}, only {list(arrays)}. "
                f"Name the arrays after the model's inputs: {[tensor.name for tensor in self.inputs]}."
            )
        if given := [name for name in self.states if name in arrays]:
            raise DeploykitError(f"{given[0]!r} is state, which the model carries from call to call. Leave it out.")
        sizes = self.sizes(arrays := self._with_batch_axes(arrays))
        if self.stream and (length := sizes[self.stream]) < self.least_length:
            raise DeploykitError(f"{self.stream} is {length}, and the model needs {self.least_length} for a result.")
        return {tensor.name: _cast(arrays[tensor.name], tensor) for tensor in self.inputs}

    def takes_shapes_of(self, arrays: Arrays) -> bool:
        """Whatever its limits are."""
        try:
            replace(self, bounds={}).sizes(self._with_batch_axes(arrays))
        except DeploykitError:
            return False
        return True

    def _with_batch_axes(self, arrays: Arrays) -> Arrays:
        """One call's array lacks the axis of the calls instead. To take it for a stream would leave state untested."""
        return {
            t.name: x
            if self.stacks_calls and fits(t.shape, x.shape)
            else with_batch_axis(x, ("calls",) * self.stacks_calls + t.shape)
            for t in self.inputs
            for x in [arrays[t.name]]
        }

    def sizes(self, arrays: Arrays) -> dict[str, int]:
        """The dynamic dimensions of a sample."""
        sizes: dict[str, int] = {}
        for tensor in self.inputs:
            wanted, shape = ("calls",) * self.stacks_calls + tensor.shape, arrays[tensor.name].shape
            if not fits(wanted, shape):
                hint = " A sample is a whole stream, with a leading axis for the calls." * self.stacks_calls
                raise DeploykitError(
                    f"{tensor.name!r} has shape {list(shape)}, but the model takes {shape_text(wanted)}.{hint}"
                )
            for size, length in zip(wanted, shape, strict=True):
                if isinstance(size, str) and sizes.setdefault(size, length) != length:
                    raise DeploykitError(f"{size} is {length} in {tensor.name!r}, but {sizes[size]} before it.")
        for size, length in sizes.items():
            least, limit = self.bounds.get(size, (1, None))
            if length < (1 if size == self.stream else least):
                raise DeploykitError(f"it is empty: {size} is {length}.")
            if limit is not None and length > limit and size != self.stream:
                raise DeploykitError(f"{size} is {length}, over its limit of {limit}. Shorten it, or raise [limit].")
        return sizes

    def calls(self, arrays: Arrays) -> Iterator[Arrays]:
        """The inputs of each call. A streamed model takes a whole sequence in chunks as long as its limit."""
        if self.stacks_calls:
            for call in range(len(arrays[self.inputs[0].name])):
                yield {name: array[call, ...] for name, array in arrays.items()}
        elif self.stream:
            length = self.sizes(arrays)[self.stream]
            chunk = self.bounds[self.stream][1] or length
            for start in range(0, length, chunk):
                yield self.frames(arrays, start, start + chunk)
            if self.flushes:
                yield self.frames(arrays, length, length)
        else:
            yield arrays

    def frames(self, arrays: Arrays, start: int, stop: int) -> Arrays:
        """A stretch of the streamed size. An input that lacks it stays whole."""
        cuts = {t.name: [slice(start, stop) if d == self.stream else slice(None) for d in t.shape] for t in self.inputs}
        return {name: np.asarray(array[tuple(cuts[name])]) for name, array in arrays.items()}

    def join(self, results: Iterable[Arrays]) -> Arrays:
        """The results of `calls`, in the form of a result file."""
        results = list(results)
        return {output.name: self._joined(output, [r[output.name] for r in results]) for output in self.outputs}

    def time_axis(self, output: Tensor) -> int | None:
        """The axis of a result that runs along the calls, or along the streamed size."""
        if self.token_count:
            return None if output.name == self.token_count else 1
        if self.stacks_calls or not self.stream:
            return 0 if self.stacks_calls else None
        computed = [i for i, dim in enumerate(output.shape) if isinstance(dim, str)]
        named = [i for i in computed if re.search(rf"(?<!\w){re.escape(self.stream)}(?!\w)", str(output.shape[i]))]
        return next(iter(named + [i for i in computed if output.shape[i] not in self.bounds]), None)

    def _joined(self, output: Tensor, parts: list[np.ndarray]) -> np.ndarray:
        if output.name == self.token_count:
            return np.sum(parts, axis=0)
        if self.token_count or not self.stacks_calls:
            axis = self.time_axis(output)
            return parts[-1] if axis is None else np.concatenate(parts, axis)
        varying = [axis for axis in range(parts[0].ndim) if len({part.shape[axis] for part in parts}) > 1]
        if varying[1:]:
            raise DeploykitError(
                f"the shape of {output.name!r} changes from call to call along two axes, so one array cannot hold it."
            )
        return np.concatenate(parts, varying[0]) if varying else np.stack(parts)


def stacked(calls: Sequence[Arrays]) -> Arrays:
    """With a leading axis for the calls: those arrays that every call has in one shape."""
    steady = [name for name, x in calls[0].items() if all(name in c and c[name].shape == x.shape for c in calls)]
    return {name: np.stack([call[name] for call in calls]) for name in steady}


def _holds_plain_numbers(array: np.ndarray, wanted: np.dtype) -> bool:
    """Flags, counts as numpy makes them, or tokens. Narrow or huge integers may be PCM, of another scale."""
    if wanted.kind == "f":
        name = array.dtype.name
        return name in ("bool", "int64") or (name == "int32" and array.max(initial=0) < _MOST_TOKENS)
    return wanted.name in ("int32", "int64") and array.dtype.kind == "f" and bool((array == array.round()).all())


def _cast(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    dtype = np.dtype(tensor.dtype)
    if KINDS.get(array.dtype.kind) != KINDS.get(dtype.kind) and not _holds_plain_numbers(array, dtype):
        raise DeploykitError(f"{tensor.name!r} is {array.dtype}, but the model takes {dtype}. Save it as {dtype}.")
    if array.dtype.kind == "f" and (np.isinf(array) if tensor.takes_nan else ~np.isfinite(array)).any():
        held = "infinity" if tensor.takes_nan else "NaN or infinity"
        raise DeploykitError(f"{tensor.name!r} holds {held}. Mend or remove this sample.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = np.asarray(array, dtype, order="C")
    if array.dtype != dtype and not (~np.isinf(cast) if dtype.kind == "f" else cast == array).all():
        raise DeploykitError(f"{tensor.name!r} holds values that do not fit the model's {dtype}.")
    return cast
