import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import cast

import ncnn
import numpy as np
import pnnx
import torch
from safetensors.numpy import load_file

from benchmarks.engines.pytorch import source_network
from benchmarks.engines.runner import Runner, carrying_state
from benchmarks.workloads import Workload
from deploykit.graph.reference import Reference
from deploykit.samples import Arrays

INT8_TAG, FLOAT_TAG = 0x000D4B38, 0
# ncnn's gates as positions among PyTorch's: IFOG from IFGO, and RUN as it is.
GATE_ORDERS = {"LSTM": [0, 1, 3, 2], "GRU": [0, 1, 2]}


def from_onnx(workload: Workload, precision: str) -> Runner:
    return _converted(workload, workload.folder / "pnnx-onnx" / "model.onnx", partial(shutil.copy, workload.onnx()))


def from_pytorch(workload: Workload, precision: str) -> Runner:
    def trace(path: Path) -> None:
        network = source_network(workload)
        if network.method != "forward":
            raise ValueError("its converter, pnnx, takes only `forward`")
        torch.jit.trace(network.module, tuple(map(torch.from_numpy, workload.examples[0].values()))).save(path)

    return _converted(workload, workload.folder / "pnnx-pytorch" / "model.pt", trace)


def _converted(workload: Workload, source: Path, write_source: Callable[[Path], object]) -> Runner:
    """Through ncnn's own converter."""
    folder = source.parent
    if not (folder / "model.ncnn.bin").exists():
        folder.mkdir(exist_ok=True)
        write_source(source)
        command = [pnnx.EXEC_PATH, source.name, "fp16=0"]
        for key, example in zip(("inputshape", "inputshape2"), workload.examples, strict=False):
            shapes = ",".join(f"{list(x.shape)}{x.dtype.kind}{8 * x.itemsize}" for x in example.values())
            command.append(f"{key}={shapes.replace(' ', '')}")
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            raise ValueError("its converter, pnnx, fails")
    batch_axes = re.findall(r"ex\.input.*batch_index=(\d+)", (folder / "model_ncnn.py").read_text())
    unbatched = [
        tuple(size for axis, size in enumerate(shape) if axis != int(batch_axis))
        for shape, batch_axis in zip(_common_shapes(workload.examples), batch_axes, strict=True)
    ]
    return _runner(folder / "model.ncnn", unbatched, workload)


def own_layer(workload: Workload, precision: str) -> Runner:
    if not workload.is_layer:
        raise ValueError("its int8 converter is not in its wheel")
    shapes = [(-1, x.shape[-1]) for x in workload.examples[0].values()]
    return _runner(write_layer(workload, precision), shapes, workload)


def write_layer(workload: Workload, precision: str) -> Path:
    """A single layer in ncnn's format, since the tool that makes int8 models is not in its wheel. Gives the stem."""
    (cell, size), inputs = cast(tuple[str, int], workload.recipe.args), workload.examples[0]
    count, rows = len(inputs), len(GATE_ORDERS[cell]) * size
    lines = [f"Input in{i} 0 1 in{i}" for i in range(count)]
    blobs = " ".join(f"{side}{i}" for side in ("in", "out") for i in range(count))
    lines.append(f"{cell} layer {count} {count} {blobs} 0={size} 1={rows * size} 8={2 * (precision == 'int8')}")
    stem = workload.folder / f"ncnn-{precision}"
    Path(f"{stem}.param").write_text("\n".join(["7767517", f"{len(lines)} {2 * count}", *lines, ""]))
    arrays = _layer_arrays(cell, load_file(str(workload.recipe.weights)), precision)
    Path(f"{stem}.bin").write_bytes(b"".join(array.tobytes() for array in arrays))
    return stem


def _layer_arrays(cell: str, weights: Arrays, precision: str) -> Iterator[np.ndarray | np.generic]:
    order = GATE_ORDERS[cell]
    w, r, w_bias, r_bias = (
        np.stack(np.split(weights[f"layer.{name}_l0"], len(order)))[order]
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    bias = w_bias + r_bias if cell == "LSTM" else np.concatenate([(w_bias + r_bias)[:2], w_bias[2:], r_bias[2:]])
    tag, scales = FLOAT_TAG, []
    if precision == "int8":
        tag, scales = INT8_TAG, [127 / np.abs(matrix).max(-1, keepdims=True) for matrix in (w, r)]
        w, r = (np.round(matrix * scale).astype(np.int8) for matrix, scale in zip((w, r), scales, strict=True))
    yield from (np.uint32(tag), w, np.uint32(FLOAT_TAG), bias, np.uint32(tag), r, *scales)


def _runner(stem: Path, input_shapes: list[tuple[int, ...]], workload: Workload) -> Runner:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise ValueError("it cannot load what its converter, pnnx, made of the model")
    names, reference = workload.examples[0], Reference(workload.model)
    inputs = [(f"in{i}", name, shape) for i, (name, shape) in enumerate(zip(names, input_shapes, strict=True))]
    output_shapes = _common_shapes([reference.run(example) for example in workload.examples])
    outputs = [(f"out{i}", shape) for i, shape in enumerate(output_shapes)]

    def call(feeds: Arrays) -> list:
        extractor = net.create_extractor()
        for blob, name, shape in inputs:
            extractor.input(blob, ncnn.Mat(feeds[name].reshape(shape)).clone())  # a layer may work in place
        return [np.array(extractor.extract(blob)[1]).reshape(shape) for blob, shape in outputs]

    return carrying_state(call, workload)


def _common_shapes(examples: list[Arrays]) -> list[tuple[int, ...]]:
    """Each array's shape, with -1 where the examples differ."""
    pairs = zip(examples[0].values(), examples[-1].values(), strict=True)
    return [tuple(a if a == b else -1 for a, b in zip(x.shape, y.shape, strict=True)) for x, y in pairs]
