"""Every way to run a workload: deploykit's two precisions, and each peer's modes. All use one thread."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.engines import artifact, litert, ncnn, onnxruntime, openvino, pytorch
from benchmarks.engines.runner import Loaded
from benchmarks.workloads import Workload


class Engine(NamedTuple):
    product: str
    precision: str
    settings: dict[str, Callable[[Workload], Loaded]]  # all are timed, and the fastest is shown

    @property
    def name(self) -> str:
        return f"{self.product} {self.precision}"

    @property
    def is_peer(self) -> bool:
        return self.product != "deploykit"


def _engines(product: str, precisions: tuple[str, ...], *settings: Callable[..., Loaded]) -> list[Engine]:
    return [Engine(product, p, {s.__name__: partial(s, precision=p) for s in settings}) for p in precisions]


# A product's fp32 comes first: a setting that fails there is not tried with fewer bits.
ENGINES = [
    *_engines("deploykit", ("fp32", "int8"), artifact.compiled),
    *_engines("LiteRT", ("fp32", "int8"), litert.unrolled, litert.fused),
    *_engines("ONNX Runtime", ("fp32", "int8"), onnxruntime.exported_graph, onnxruntime.source_graph),
    *_engines("OpenVINO", ("fp32", "default"), openvino.fixed_shapes),
    *_engines("ncnn", ("fp32",), ncnn.from_onnx, ncnn.from_pytorch, ncnn.own_layer),
    *_engines("ncnn", ("int8",), ncnn.own_layer),
    *_engines("PyTorch", ("fp32", "int8"), pytorch.eager, pytorch.eager_without_onednn),
]
