"""Run a model in ONNX Runtime, as the reference for everything that deploykit makes of it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from deploykit.errors import DeploykitError, stage
from deploykit.graph.corrections import corrected
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import Metadata
from deploykit.graph.session import Session
from deploykit.samples import Arrays
from deploykit.samples.inference import Inference, Stream
from deploykit.support.isolation import Isolated

Run = Callable[[Arrays], Arrays]
# ONNX Runtime's messages hold its status code, and the C++ file and function that they come from.
_SOURCE_LOCATIONS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:h|cc):\d+ (?:[^(]*onnxruntime::[^(]*\(.*?\)(?: const)? )?"
)


class Reference(Inference):
    """A snapshot of the model. A streamed one takes a sample in chunks of `chunk` frames, or else in one call.

    One that is `timed` runs the graph as an app would, with no `corrections`.
    """

    def __init__(self, model: ir.Model, threads: int = 1, chunk: int | None = None, timed: bool = False) -> None:
        self.interface = model_interface(model).in_chunks(chunk)
        self._state = Metadata.of(model).state
        first = {str(value.name): first_state(value) for value in model.graph.inputs if value.name in self._state}
        with _stage("loading the model into ONNX Runtime"):
            serialized = ir.to_proto(model if timed else corrected(model)).SerializeToString()
            self._session = Isolated(Session, serialized, self._state, first, threads)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """One call, with every output. A state that `feeds` leaves out has its first value."""
        with _stage("running the model in ONNX Runtime"):
            return self._session.call(Session.run, [_arrays(feeds)], ())[0]

    def run_stream(self, calls: Stream) -> list[Arrays]:
        with _stage("running the model in ONNX Runtime"):
            return self._session.call(Session.run, [_arrays(call) for call in calls], set(self._state.values()))

    def time(self, streams: Sequence[Stream], seconds: float) -> list[int]:
        """Nanoseconds for each call, of ONNX Runtime's own `run` alone."""
        with _stage("timing ONNX Runtime"):
            return self._session.call(Session.time, streams, seconds)


def _arrays(feeds: Mapping[str, np.ndarray]) -> Arrays:
    return {name: np.asarray(x) for name, x in feeds.items()}


@contextmanager
def _stage(doing: str) -> Iterator[None]:
    try:
        with stage(doing):
            yield
    except DeploykitError as error:
        raise DeploykitError(_SOURCE_LOCATIONS.sub("", str(error))) from error.__cause__


def first_state(value: ir.Value) -> np.ndarray:
    """What a state input holds before the first call. Only a step that `export` is about to loop has open sizes."""
    if value.const_value is not None:
        return value.const_value.numpy()
    assert value.shape is not None and value.dtype is not None
    return np.zeros([dim if isinstance(dim, int) else 1 for dim in value.shape], value.dtype.numpy())
