import openvino

from benchmarks.engines.runner import Runner, carrying_state
from benchmarks.workloads import Workload
from deploykit.samples import Arrays

# Left to itself, OpenVINO computes in bf16 on a CPU that has it.
HINTS = {"default": {}, "fp32": {"INFERENCE_PRECISION_HINT": "f32"}}


def free_shapes(workload: Workload, precision: str) -> Runner:
    request = _request(openvino.Core().read_model(workload.onnx()), precision)
    return carrying_state(lambda feeds: request.infer(feeds, share_inputs=True).to_tuple(), workload)


def fixed_shapes(workload: Workload, precision: str) -> Runner:
    """The request's own buffers are filled in place, which skips most of its Python wrapper."""
    if len(workload.examples) > 1:
        raise ValueError("the inputs' shapes vary from sample to sample")
    example, model = workload.examples[0], openvino.Core().read_model(workload.onnx())
    model.reshape({name: list(array.shape) for name, array in example.items()})
    request = _request(model, precision)
    inputs = [(name, request.get_tensor(name).data) for name in example]
    outputs = [request.get_tensor(name) for name in workload.outputs]
    infer = super(openvino.InferRequest, request).infer

    def call(feeds: Arrays) -> list:
        for name, buffer in inputs:
            buffer[...] = feeds[name]
        infer({}, share_outputs=True, decode_strings=False)
        return [tensor.data.copy() for tensor in outputs]

    return carrying_state(call, workload)


def _request(model: openvino.Model, precision: str) -> openvino.InferRequest:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    return openvino.Core().compile_model(model, "CPU", settings | HINTS[precision]).create_infer_request()
