"""An ONNX Runtime session that carries state. It runs in `isolation`'s worker, so this module imports little."""

import time
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]


class Session:
    def __init__(self, model: bytes, state: Mapping[str, str], first: Arrays, threads: int) -> None:
        """`state` maps each state input to the output that feeds it, and `first` to its first value."""
        import onnxruntime  # only the worker loads it

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4
        # Fusing DequantizeLinear into its product would round the activations, which the graph does not ask for.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._state, self._first = state, first

    def run(self, calls: Sequence[Arrays], left_out: Container[str]) -> list[Arrays]:
        """Each call's outputs."""
        return [{name: x for name, x in outputs.items() if name not in left_out} for outputs, _ in self._stream(calls)]

    def time(self, streams: Sequence[Sequence[Arrays]], seconds: float) -> list[int]:
        """Nanoseconds for each call of whole passes over the streams, after one pass to warm up."""

        def one_pass() -> list[int]:
            return [nanoseconds for calls in streams for _, nanoseconds in self._stream(calls)]

        one_pass()
        deadline, times = time.monotonic() + seconds, one_pass()
        while time.monotonic() < deadline:
            times += one_pass()
        return times

    def _stream(self, calls: Sequence[Arrays]) -> Iterator[tuple[Arrays, int]]:
        """A call that gives a state's value overrides the one that is carried."""
        carried = self._first
        for call in calls:
            feeds, start = carried | call, time.perf_counter_ns()
            results = self._session.run(self._outputs, feeds)
            nanoseconds = time.perf_counter_ns() - start
            outputs = dict(zip(self._outputs, results, strict=True))
            carried = {name: outputs[output] for name, output in self._state.items()}
            yield outputs, nanoseconds


def version() -> str:
    import onnxruntime

    return str(onnxruntime.__version__)
