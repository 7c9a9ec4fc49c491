from collections.abc import Callable
from pathlib import Path

import onnx
import onnx2tf
import onnxsim
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.options import CpuOptions, Options

from benchmarks.engines.runner import Loaded, Runner, carrying_state
from benchmarks.tflite.graph import Graph
from benchmarks.tflite.recurrences import cut_out, put_back, recurrences
from benchmarks.tflite.weights import make_products_dense, quantize
from benchmarks.workloads import Workload
from deploykit.samples import Arrays

MOST_UNROLLED = 1000  # steps, in all layers


def unrolled(workload: Workload, precision: str) -> Loaded:
    """XNNPACK has no recurrent operator, so it takes a layer only in this form."""
    if not (workload.folder / "litert-unrolled-fp32.tflite").exists():
        model = _with_fixed_shapes(workload)
        layers = recurrences(model)
        if (steps := sum(layer.steps for layer in layers)) > MOST_UNROLLED:
            raise ValueError(f"{steps:,} steps are too many to unroll")
        cuts = cut_out(model, layers)
        put_back(graph := _converted(model, workload), layers, *cuts)
        _write(graph, workload, "unrolled")
    # One frame shares no large matrix, and `CompiledModel` cannot give tokens whose number varies.
    cached = not (workload.samples.interface.stacks_calls or workload.metadata.decode)
    return _loaded(workload, f"unrolled-{precision}", _with_weight_cache if cached else _interpreted)


def fused(workload: Workload, precision: str) -> Loaded:
    """With LiteRT's own operator for an LSTM over a sequence."""
    if not (workload.folder / "litert-fused-fp32.tflite").exists():
        if workload.metadata.state or {node.op_type for node in workload.model.graph} & {"LSTM", "GRU"} != {"LSTM"}:
            raise ValueError("its fused operator is an LSTM whose state is its own")
        _write(_converted(_with_fixed_shapes(workload), workload), workload, "fused")
    return _loaded(workload, f"fused-{precision}", _interpreted)


def _with_fixed_shapes(workload: Workload) -> onnx.ModelProto:
    if workload.metadata.decode not in (None, "ctc"):
        raise ValueError("its decoding loop would have to be in the app")
    shapes = {name: list(array.shape) for name, array in workload.example.items()}
    return onnxsim.simplify(onnx.load(workload.onnx()), overwrite_input_shapes=shapes)[0]


def _converted(model: onnx.ModelProto, workload: Workload) -> Graph:
    folder, names = workload.folder / "onnx2tf", [value.name for value in model.graph.input]
    try:
        onnx2tf.convert(
            onnx_graph=model,
            output_folder_path=str(folder),
            keep_shape_absolutely_input_names=names,
            not_use_onnxsim=True,
            verbosity="error",
        )
    except (Exception, SystemExit) as error:
        raise ValueError("its converter, onnx2tf, fails") from error
    return Graph(folder / "model_float32.tflite")


def _write(graph: Graph, workload: Workload, form: str) -> None:
    make_products_dense(graph)
    graph.write(workload.folder / f"litert-{form}-fp32.tflite")
    quantize(graph)
    graph.write(workload.folder / f"litert-{form}-int8.tflite")


def _loaded(workload: Workload, form: str, runner: Callable[[Path, Workload], Runner]) -> Loaded:
    path = workload.folder / f"litert-{form}.tflite"
    return Loaded(runner(path, workload), runner(_write_idle(workload), workload), path, fixed_shapes=True)


def _write_idle(workload: Workload) -> Path:
    graph = Graph()
    graph.inputs = [graph.tensor(array.shape, array.dtype) for array in workload.example.values()]
    for array in workload.expected.example.values():
        graph.outputs.append(output := graph.tensor(array.shape, array.dtype))
        graph.reshape(graph.constant(array), into=output)  # an output that is a constant is logged on every call
    graph.write(path := workload.folder / "litert-idle.tflite")
    return path


def _interpreted(path: Path, workload: Workload) -> Runner:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    given, taken = (
        [interpreter.tensor(each["index"]) for each in details]
        for details in (interpreter.get_input_details(), interpreter.get_output_details())
    )
    inputs = list(zip(given, workload.example, strict=True))
    outputs = list(zip(taken, (array.shape for array in workload.expected.example.values()), strict=True))

    def call(feeds: Arrays) -> list:
        interpreter.reset_all_variables()  # a fused LSTM keeps its state
        for tensor, name in inputs:
            tensor()[...] = feeds[name]
        interpreter.invoke()
        return [tensor().reshape(shape).copy() for tensor, shape in outputs]

    return carrying_state(call, workload)


def _with_weight_cache(path: Path, workload: Workload) -> Runner:
    """Without the cache, which `Interpreter` lacks, XNNPACK keeps a copy of a matrix for each unrolled step."""
    options = Options(cpu_options=CpuOptions(num_threads=1, xnnpack_weight_cache_path=":memory"))
    model = CompiledModel.from_file(str(path), options=options)
    given, taken = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs = list(zip(given, workload.example, strict=True))
    outputs = list(zip(taken, workload.expected.example.values(), strict=True))

    def call(feeds: Arrays) -> list:
        for buffer, name in inputs:
            buffer.write(feeds[name])
        model.run_by_index(0, given, taken)
        return [buffer.read(like.size, like.dtype).reshape(like.shape) for buffer, like in outputs]

    return carrying_state(call, workload)
