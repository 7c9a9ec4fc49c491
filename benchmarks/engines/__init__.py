"""Every way to run a workload: deploykit's two precisions, and each peer's modes. All use one thread."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import deploykit
from benchmarks.engines import ncnn, onnxruntime, openvino, pytorch
from benchmarks.engines.runner import Runner
from benchmarks.workloads import Workload


class Engine(NamedTuple):
    product: str
    precision: str
    settings: dict[str, Callable[[Workload], Runner]]  # all are timed, and the fastest is shown

    @property
    def name(self) -> str:
        return f"{self.product} {self.precision}"

    @property
    def is_peer(self) -> bool:
        return self.product != "deploykit"


def artifact(workload: Workload, precision: str, threads: int = 1) -> Runner:
    model = deploykit.load(workload.artifact(precision, threads))
    if not workload.metadata.state:
        return lambda calls: [model.run(feeds) for feeds in calls]
    stream = model.stream()
    finish = stream.flush if workload.samples.interface.flushes else stream.step

    def run(calls: list) -> list:
        stream.reset()
        return [*map(stream.step, calls[:-1]), finish(calls[-1])]

    return run


def _engines(product: str, precisions: tuple[str, ...], *settings: Callable[..., Runner]) -> list[Engine]:
    return [Engine(product, p, {s.__name__: partial(s, precision=p) for s in settings}) for p in precisions]


ENGINES = [
    *_engines("deploykit", ("int8", "fp32"), artifact),
    *_engines("ONNX Runtime", ("int8", "fp32"), onnxruntime.exported_graph, onnxruntime.source_graph),
    *_engines("OpenVINO", ("default", "fp32"), openvino.free_shapes, openvino.fixed_shapes),
    *_engines("ncnn", ("int8",), ncnn.own_layer),
    *_engines("ncnn", ("fp32",), ncnn.from_onnx, ncnn.from_pytorch, ncnn.own_layer),
    *_engines("PyTorch", ("int8", "fp32"), pytorch.eager, pytorch.eager_without_onednn),
]
