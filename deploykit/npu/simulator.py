"""Run an NPU artifact with no board.

The simulator cannot load a .rknn file: it runs a graph that it has just built. So the artifact keeps what each region
was built from, and the region is built again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import onnx_ir as ir

from deploykit.artifact.manifest import VERIFY_FOLDER, read_manifest
from deploykit.errors import stage
from deploykit.graph.files import load_model
from deploykit.harness.devices import Subprocess
from deploykit.harness.provenance import Provenance
from deploykit.npu.bridge import bridged
from deploykit.npu.runner import RegionRunner
from deploykit.npu.toolkit import Call, RknnModel, Toolkit, start_toolkit
from deploykit.samples.sources import read_npz
from deploykit.support import progress


def simulated_runner(toolkit: Toolkit, built: RknnModel) -> RegionRunner:
    return RegionRunner(built.input_shapes, built.output_shapes, partial(toolkit.simulate, built))


def simulator_files(index: int, model: ir.Model, calibration: list[Call]) -> dict[str, bytes]:
    """What `simulated` needs of a region, by its path in the artifact."""
    np.savez(arrays := BytesIO(), *(np.stack(inputs) for inputs in zip(*calibration, strict=True)))
    graph_file, calibration_file = _paths(index)
    return {graph_file: ir.to_proto(model).SerializeToString(), calibration_file: arrays.getvalue()}


@contextmanager
def simulated(artifact: Path, program: Subprocess) -> Iterator[Subprocess]:
    """The artifact's program, with its NPU calls answered by the toolkit's simulator."""
    manifest = read_manifest(artifact)
    assert manifest.npu is not None
    platform = manifest.npu["platform"]
    with start_toolkit(platform) as shared, ExitStack() as others:
        runners = {}
        for index, region in enumerate(progress.track(manifest.npu["regions"], "Starting the NPU's simulator")):
            graph_file, calibration_file = (artifact / path for path in _paths(index))
            model = load_model(graph_file)
            with stage(f"reading {calibration_file}"):
                calibration = list(zip(*read_npz(calibration_file).values(), strict=True))
            # A quantized region gets a process of its own, as when it was chosen.
            toolkit = others.enter_context(start_toolkit(platform)) if calibration else shared
            built = toolkit.build(model, region["precision"], calibration, f"region {index}")
            runners[region["sha256"]] = simulated_runner(toolkit, built)
        with bridged(manifest.target, runners) as environment:
            yield replace(
                program, place=Provenance("simulator", "Rockchip's simulator, not a board"), environment=environment
            )


def _paths(index: int) -> tuple[str, str]:
    return f"{VERIFY_FOLDER}/npu/region{index}.onnx", f"{VERIFY_FOLDER}/npu/region{index}.npz"
