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
from benchmarks.engines.runner import Loaded, Runner, carrying_state
from benchmarks.workloads import Workload
from deploykit.samples import Arrays

INT8_TAG, FLOAT_TAG = 0x000D4B38, 0
# ncnn's gates as positions among PyTorch's: IFOG from IFGO, and RUN as it is.
GATE_ORDERS = {"LSTM": [0, 1, 3, 2], "GRU": [0, 1, 2]}


def from_onnx(workload: Workload, precision: str) -> Loaded:
    return _converted(workload, workload.folder / "pnnx-onnx" / "model.onnx", partial(shutil.copy, workload.onnx()))


def from_pytorch(workload: Workload, precision: str) -> Loaded:
    def trace(path: Path) -> None:
        network = source_network(workload)
        if network.method != "forward":
            raise ValueError("its converter, pnnx, takes only `forward`")
        torch.jit.trace(network.module, tuple(map(torch.from_numpy, workload.example.values()))).save(path)

    return _converted(workload, workload.folder / "pnnx-pytorch" / "model.pt", trace)


def _converted(workload: Workload, source: Path, write_source: Callable[[Path], object]) -> Loaded:
    """Through ncnn's own converter."""
    if workload.is_layer:
        raise ValueError("a single layer needs no converter")
    folder = source.parent
    if not (folder / "model.ncnn.bin").exists():
        folder.mkdir(exist_ok=True)
        write_source(source)
        shapes = ",".join(f"{list(x.shape)}{x.dtype.kind}{8 * x.itemsize}" for x in workload.example.values())
        command = [pnnx.EXEC_PATH, source.name, "fp16=0", f"inputshape={shapes.replace(' ', '')}"]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            raise ValueError("its converter, pnnx, fails")
    batch_axes = re.findall(r"ex\.input.*batch_index=(\d+)", (folder / "model_ncnn.py").read_text())
    unbatched = [
        tuple(size for axis, size in enumerate(x.shape) if axis != int(batch_axis))
        for x, batch_axis in zip(workload.example.values(), batch_axes, strict=True)
    ]
    return _loaded(folder / "model.ncnn", unbatched, workload)


def own_layer(workload: Workload, precision: str) -> Loaded:
    if not workload.is_layer:
        raise ValueError("its int8 converter is not in its wheel")
    shapes = [(-1, x.shape[-1]) for x in workload.example.values()]
    return _loaded(write_layer(workload, precision), shapes, workload)


def write_layer(workload: Workload, precision: str) -> Path:
    """A single layer in ncnn's format, since the tool that makes int8 models is not in its wheel. Gives the stem."""
    (cell, size), inputs = cast(tuple[str, int], workload.recipe.args), workload.example
    count, rows = len(inputs), len(GATE_ORDERS[cell]) * size
    lines = [f"Input in{i} 0 1 in{i}" for i in range(count)]
    blobs = " ".join(f"{side}{i}" for side in ("in", "out") for i in range(count))
    lines.append(f"{cell} layer {count} {count} {blobs} 0={size} 1={rows * size} 8={2 * (precision == 'int8')}")
    arrays = _layer_arrays(cell, load_file(str(workload.recipe.weights)), precision)
    return _write(workload.folder / f"ncnn-{precision}", lines, 2 * count, b"".join(x.tobytes() for x in arrays))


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


def _loaded(stem: Path, input_shapes: list[tuple[int, ...]], workload: Workload) -> Loaded:
    run, idle = (_runner(each, input_shapes, workload) for each in (stem, _write_idle(workload)))
    return Loaded(run, idle, fixed_shapes=True)


def _write_idle(workload: Workload) -> Path:
    sizes = [array.size for array in workload.expected.example.values()]
    lines = [f"Input in{i} 0 1 in{i}" for i in range(len(workload.example))]
    lines += [f"MemoryData out{i} 0 1 out{i} 0={size}" for i, size in enumerate(sizes)]
    return _write(workload.folder / "ncnn-idle", lines, len(lines), bytes(4 * sum(sizes)))


def _write(stem: Path, layers: list[str], blobs: int, weights: bytes) -> Path:
    Path(f"{stem}.param").write_text("\n".join(["7767517", f"{len(layers)} {blobs}", *layers, ""]))
    Path(f"{stem}.bin").write_bytes(weights)
    return stem


def _runner(stem: Path, input_shapes: list[tuple[int, ...]], workload: Workload) -> Runner:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise ValueError("it cannot load what its converter, pnnx, made of the model")
    shapes = zip(workload.example, input_shapes, strict=True)
    inputs = [(f"in{i}", name, shape) for i, (name, shape) in enumerate(shapes)]
    outputs = [(f"out{i}", array.shape) for i, array in enumerate(workload.expected.example.values())]

    def call(feeds: Arrays) -> list:
        extractor = net.create_extractor()
        for blob, name, shape in inputs:
            extractor.input(blob, ncnn.Mat(feeds[name].reshape(shape)).clone())  # a layer may work in place
        return [np.array(extractor.extract(blob)[1]).reshape(shape) for blob, shape in outputs]

    return carrying_state(call, workload)
