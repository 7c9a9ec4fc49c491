from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession, SessionOptions
from onnxruntime.quantization import QuantType, quantize_dynamic

from benchmarks.engines.runner import Loaded, Runner, carrying_state, idle_onnx
from benchmarks.workloads import Workload


def exported_graph(workload: Workload, precision: str) -> Loaded:
    """deploykit's export: simplified, with cells fused, and with any decoding loop inside the graph."""
    return _loaded(exported_file(workload, precision), workload, {})


def source_graph(workload: Workload, precision: str) -> Loaded:
    """The file that the model's makers wrote, in case our export does not suit this engine."""
    recipe = workload.recipe
    if not recipe.model.endswith(".onnx") or recipe.decode or recipe.stream or recipe.loop:
        raise ValueError("the source is not one ONNX graph with the same interface")
    return _loaded(_file(Path(recipe.model), precision, workload.folder / "ort-int8-source.onnx"), workload, recipe.fix)


def exported_file(workload: Workload, precision: str) -> Path:
    return _file(workload.onnx(), precision, workload.folder / "ort-int8-exported.onnx")


def _file(path: Path, precision: str, quantized: Path) -> Path:
    if precision == "int8" and not quantized.exists():
        products, subgraphs = ["LSTM", "MatMul", "Gemm"], {"EnableSubgraph": True}
        quantize_dynamic(path, quantized, products, weight_type=QuantType.QInt8, extra_options=subgraphs)
    return quantized if precision == "int8" else path


def _loaded(path: Path, workload: Workload, fixed: Mapping[str, object]) -> Loaded:
    return Loaded(_runner(path, workload, fixed), _runner(idle_onnx(workload), workload, {}), path)


def _runner(path: Path, workload: Workload, fixed: Mapping[str, object]) -> Runner:
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session, outputs = InferenceSession(path, options), workload.outputs
    arrays = {name: np.array(value) for name, value in fixed.items()}
    return carrying_state(lambda feeds: session.run(outputs, feeds | arrays), workload)
