"""Compile a graph and run its real artifact, on the host or under qemu."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from deploykit.artifact import protocol
from deploykit.artifact.manifest import read_manifest
from deploykit.artifact.writer import write_artifact
from deploykit.compiler import compile_graph
from deploykit.errors import DeploykitError
from deploykit.graph.build import all_values
from deploykit.graph.metadata import Metadata
from deploykit.harness.devices import check_device, open_device
from deploykit.machines import find_target, runs_natively
from tests.compiler.spelled_vnni import without_vnni

_FOLDER = tempfile.TemporaryDirectory(prefix="deploykit-tests-")
# The instruction set that runs each one's kernels where this machine lacks VNNI.
_WITHOUT_VNNI = {"avx512-vnni": "avx512", "avx-vnni": "avx2"}


def _x86_target(isa):
    path = Path(_FOLDER.name, f"{isa}.toml")
    path.write_text(f'base = "x86-64-v3"\nisa = "{isa}"', encoding="utf-8")
    return str(path)


# The target to give `artifact` for each instruction set. It skips the test where nothing here can run one.
INSTRUCTION_SETS = {
    "avx2": "x86-64-v3",
    "neon-dot": "rk3588",
    "neon": "aarch64",
    "armv7-neon": "armv7",
    "dsp-fpv4": "cortex-m4",
    "dsp-fpv5": "cortex-m7",
    "helium": "cortex-m55",
    "simd128": "wasm32",
    "portable-c": "c",
    "rvv": "riscv64",
    "rv32imafc": "rv32imafc",
    "rv32imc": "rv32imc",
    "armv7-m": "cortex-m3",
    "armv6-m": "cortex-m0plus",
    **{isa: _x86_target(isa) for isa in ("avx512-vnni", "avx-vnni", "avx512")},
    find_target("host").isa: "host",
}
# For a test that takes seconds on each. `make test` runs this machine's and one of Arm's.
SLOW_INSTRUCTION_SETS = [
    pytest.param(isa, marks=[] if target in ("host", "rk3588") else pytest.mark.slow)
    for isa, target in INSTRUCTION_SETS.items()
]
# Its first link builds musl, which takes over a minute.
SLOW_ANDROID = pytest.param("android-arm64", marks=pytest.mark.slow)


def parse(text, opset=18, **constants):
    """A model from ONNX text, with initializers by name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), n) for n, v in constants.items())
    return model


def runnable(target):
    """The target to link for, unless this machine cannot run it: the test is then skipped, with the cause."""
    found = find_target(target)
    if found.isa in _WITHOUT_VNNI and not runs_natively(found):
        found = found.model_copy(update={"isa": _WITHOUT_VNNI[found.isa]})
    try:
        check_device(found, None)
    except DeploykitError as missing:
        pytest.skip(str(missing))
    return found


def compiled(model, target="host", threads=1, **metadata):
    model = ir.from_proto(model)
    Metadata(**metadata).store(model)
    return compile_graph(model, find_target(target), "model", threads)


def artifact(model, target="host", threads=1, **metadata):
    runnable(target)  # a skip should not wait for the compiler
    return linked(compiled(model, target, threads, **metadata), target)


def linked(made, target):
    folder, linked_for = Path(tempfile.mkdtemp(dir=_FOLDER.name)), runnable(target)
    if linked_for != find_target(target):
        made = replace(made, assembly=without_vnni(made.assembly))
    write_artifact(folder, made, linked_for, "model")
    return folder


def run(folder, calls):
    """Each call's results, from the artifact's own program."""
    return [results for (results,) in run_streams(folder, [[feeds] for feeds in calls])]


def run_streams(folder, streams):
    """For each stream, each call's results. Every stream starts from the first state."""
    manifest = read_manifest(folder)
    with tempfile.TemporaryFile() as inputs, open_device(folder, manifest, None) as device:
        protocol.write_calls(inputs, manifest.interface, streams)
        inputs.seek(0)
        with device.launch(["run", "-", "-"], inputs) as output:
            return list(protocol.read_results(output, manifest.interface))


def side_by_side(models):
    """One model that holds them all, so that they share a link. Names get the prefix "0_", "1_", …"""
    whole = onnx.helper.make_model(onnx.GraphProto(name="all"), opset_imports=models[0].opset_import, ir_version=10)
    for number, model in enumerate(models):
        graph = ir.from_proto(copy.deepcopy(model.graph))  # renaming a weight writes to its proto
        for named in [*all_values(graph), *graph.all_nodes()]:
            named.name = named.name and f"{number}_{named.name}"
        whole.graph.MergeFrom(ir.to_proto(graph))
    return whole
