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
from deploykit.harness.devices import check_device, open_device
from deploykit.machines import find_target
from deploykit.metadata import Metadata

_HOST = find_target("host")
# AVX-512 has the same 256-bit dot product under another encoding, so such a host runs AVX-VNNI's kernels too.
_REENCODED = "avx-vnni on the host"
_LACKING = "this machine lacks {}, and qemu cannot run it"
# The target to give `artifact` for each instruction set. It skips the test where nothing here can run one.
INSTRUCTION_SETS = {
    "avx2": "x86-64-v3",
    "neon-dot": "rk3588",
    "neon": "aarch64",
    "armv7-neon": "armv7",
    "dsp-fpv4": "cortex-m4",
    "dsp-fpv5": "cortex-m7",
    "helium": "cortex-m55",
    "avx512-vnni": _LACKING.format("avx512-vnni"),
    "avx-vnni": _REENCODED if _HOST.isa == "avx512-vnni" else _LACKING.format("avx-vnni"),
    _HOST.isa: "host",
}
_FOLDER = tempfile.TemporaryDirectory(prefix="deploykit-tests-")


def parse(text, opset=18, **constants):
    """A model from ONNX text, with initializers by name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), n) for n, v in constants.items())
    return model


def runnable(target):
    """The target to link for, unless this machine cannot run it: the test is then skipped, with the cause."""
    if target in map(_LACKING.format, INSTRUCTION_SETS):
        pytest.skip(target)
    found = _HOST if target == _REENCODED else find_target(target)
    try:
        check_device(found, None)
    except DeploykitError as missing:
        pytest.skip(str(missing))
    return found


def compiled(model, target="host", threads=1, **metadata):
    model = ir.from_proto(model)
    Metadata(**metadata).store(model)
    if target == _REENCODED:
        made = compile_graph(model, _HOST.model_copy(update={"cpu": "x86-64-v3", "isa": "avx-vnni"}), "model", threads)
        return replace(made, assembly=made.assembly.replace("{vex}", "{evex}"))
    target = find_target(target)
    return compile_graph(model, target, "model", threads)


def artifact(model, target="host", threads=1, **metadata):
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    linked_for = runnable(target)
    write_artifact(folder, compiled(model, target, threads, **metadata), linked_for, "model")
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
