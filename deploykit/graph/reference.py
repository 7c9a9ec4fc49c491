"""Run a model in ONNX Runtime, as the reference for everything that deploykit makes of it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import onnxruntime

from deploykit.errors import DeploykitError, stage
from deploykit.metadata import Metadata

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]
# ONNX Runtime's messages hold its status code, and the C++ file and function that they come from.
_SOURCE_LOCATIONS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:h|cc):\d+ (?:[^(]*onnxruntime::[^(]*\(.*?\)(?: const)? )?"
)


class Reference:
    """A snapshot of the model."""

    def __init__(self, model: ir.Model, threads: int = 1) -> None:
        metadata = Metadata.of(model)
        self._state = metadata.state
        self._call_per_row = bool(metadata.state) and metadata.stream is None
        self._first = {value.name: first_state(value) for value in model.graph.inputs if value.name in self._state}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4
        # Fusing DequantizeLinear into its product would round the activations, which the graph does not ask for.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        with _stage("loading the model into ONNX Runtime"):
            self.session = onnxruntime.InferenceSession(
                ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        self._outputs = [output.name for output in self.session.get_outputs()]

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """One call, with every output. A state that `feeds` leaves out has its first value."""
        with _stage("running the model in ONNX Runtime"):
            results = self.session.run(None, self._first | {name: np.asarray(x) for name, x in feeds.items()})
        return dict(zip(self._outputs, results, strict=True))

    def run_sample(self, sample: Mapping[str, np.ndarray], first: Arrays | None = None) -> Arrays:
        """A whole sample, with state fed back, in the form of a result file. A streamed model takes it in one chunk."""
        state = first or {}
        kept = [name for name in self._outputs if name not in self._state.values()]
        if not self._call_per_row:
            result = self.run({**sample, **state})
            return {name: result[name] for name in kept}
        rows: dict[str, list[np.ndarray]] = {name: [] for name in kept}
        for call in zip(*sample.values(), strict=True):
            result = self.run(dict(zip(sample, call, strict=True)) | state)
            state = {name: result[output] for name, output in self._state.items()}
            for name in kept:
                rows[name].append(result[name])
        return {name: np.stack(arrays) for name, arrays in rows.items()}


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
