from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.workloads import Workload
from deploykit.samples import Arrays

# Takes the inputs of one sample's calls. Each result is fresh arrays, by name or in the order of the graph's outputs.
Runner = Callable[[list[Arrays]], list]


class Loaded(NamedTuple):
    """A workload in one engine."""

    run: Runner
    idle: Runner  # the same Python around a model that only gives constants of the example's shapes
    file: Path | None = None  # what an app would ship
    fixed_shapes: bool = False  # it takes only the typical samples


def idle_onnx(workload: Workload, with_state: bool = True) -> Path:
    if not (path := workload.folder / f"idle{'' if with_state else '-stateless'}.onnx").exists():
        left_out = () if with_state else {*workload.metadata.state, *workload.metadata.state.values()}
        inputs, outputs = (
            {name: array for name, array in arrays.items() if name not in left_out}
            for arrays in (workload.example, workload.expected.example)
        )
        nodes = [helper.make_node("Constant", [], [n], value=numpy_helper.from_array(x)) for n, x in outputs.items()]
        graph = helper.make_graph(nodes, "idle", _declared(inputs), _declared(outputs))
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def _declared(arrays: Arrays) -> list[onnx.ValueInfoProto]:
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
    return [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in arrays.items()]


def carrying_state(call: Callable[[Arrays], Sequence[np.ndarray]], workload: Workload) -> Runner:
    """What an app does around an engine that keeps no state."""
    first = workload.first_state
    sources = [(name, workload.outputs.index(output)) for name, output in workload.metadata.state.items()]

    def run(calls: list[Arrays]) -> list:
        state, results = first.copy(), []
        for feeds in calls:
            results.append(result := call(feeds | state))
            for name, index in sources:
                state[name] = result[index]
        return results

    return run
