"""Estimate, with llvm-mca, how busy the int8 inner loops keep an Arm core. These are estimates: no board runs here.

python -m benchmarks.arm.loops [--mca llvm-mca-19]
"""

import argparse
import re
import subprocess
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from deploykit.compiler import compile_graph
from deploykit.graph.metadata import Metadata
from deploykit.machines import find_target

# The target, llvm-mca's model of its core, and the 128-bit `sdot`s that the core can start in a cycle.
CORES = {"Cortex-A76": ("rk3588", "neoverse-n1", 2), "Cortex-A55": ("rk3568", "cortex-a55", 1)}
GATES = {"LSTM": 4, "GRU": 3}
SIZE = 256


def assembly(cell: str, precision: str, target_name: str) -> str:
    extra = ", linear_before_reset = 1" if cell == "GRU" else ""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        layer (float[T, 1, {SIZE}] x) => (float[T, 1, 1, {SIZE}] y) {{
            w = DequantizeLinear(levels, scales)  y = {cell}<hidden_size = {SIZE}{extra}>(x, w, w) }}""")
    levels = np.random.default_rng(0).integers(-127, 128, (1, GATES[cell] * SIZE, SIZE), np.int8)
    for name, values in {"levels": levels, "scales": np.full(levels.shape[1], 1e-3, np.float32)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    graph, target = ir.from_proto(model), find_target(target_name)
    Metadata(precisions={"w": precision}).store(graph)
    return compile_graph(graph, target, "layer").assembly


def inner_loops(text: str) -> Iterator[tuple[str, str]]:
    """Each loop with no other inside it that holds an `sdot`, and the job of its kernel."""
    for kernel in text.split("\t.hidden")[1:]:
        for loop in re.finditer(
            r"^(\.L\w+BB\w+):\n(?:(?!\.L\w+BB).*\n)*?\t(?:b\.\w+|cbnz)\t(?:\w+, )?\1$", kernel, re.M
        ):
            if "sdot" in loop[0]:
                yield "recurrence" if "\tfmin\t" in kernel else "projection", loop[0] + "\n"  # only gates clamp


def cycles(loop: str, model: str, mca: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={model}", "-iterations=200"]
    report = subprocess.run(command, input=loop, text=True, capture_output=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19")
    mca = parser.parse_args().mca
    print("| Core | Kernel | Inner loops | `sdot`s a cycle, by estimate | Spills |\n" + "| --- " * 5 + "|")
    for core, (target, model, peak) in CORES.items():
        kernels = [assembly(cell, precision, target) for cell in GATES for precision in ("int8", "int8x15")]
        found = [pair for text in kernels for pair in inner_loops(text)]
        for job in ("projection", "recurrence"):
            loops = [loop for kind, loop in found if kind == job]
            shares = [loop.count("sdot") / cycles(loop, model, mca) / peak for loop in loops]
            spills = sum(loop.count("[sp") for loop in loops)
            span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
            print(f"| {core} | {job} | {len(loops)} | {span} of {peak} | {spills} |")


if __name__ == "__main__":
    main()
