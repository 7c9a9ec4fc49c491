from pathlib import Path

import openvino

from benchmarks.engines.runner import Loaded, Runner, carrying_state, idle_onnx
from benchmarks.workloads import Workload
from deploykit.samples import Arrays

SETTINGS = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
# Left to itself, OpenVINO computes in bf16 on a CPU that has it.
HINTS = {"default": {}, "fp32": {"INFERENCE_PRECISION_HINT": "f32"}}


def fixed_shapes(workload: Workload, precision: str) -> Loaded:
    run, idle = (_runner(path, workload, precision) for path in (workload.onnx(), idle_onnx(workload)))
    return Loaded(run, idle, fixed_shapes=True)


def _runner(path: Path, workload: Workload, precision: str) -> Runner:
    """The request's own buffers are filled in place, which skips most of its Python wrapper."""
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in workload.example.items()})
    request = core.compile_model(model, "CPU", SETTINGS | HINTS[precision]).create_infer_request()
    inputs = [(name, request.get_tensor(name).data) for name in workload.example]
    outputs = [request.get_tensor(name) for name in workload.outputs]
    infer = super(openvino.InferRequest, request).infer

    def call(feeds: Arrays) -> list:
        for name, buffer in inputs:
            buffer[...] = feeds[name]
        infer({}, share_outputs=True, decode_strings=False)
        return [tensor.data.copy() for tensor in outputs]

    return carrying_state(call, workload)
