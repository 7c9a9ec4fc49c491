"""From a model to the NPU's part of an artifact, top to bottom."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from deploykit.accuracy import Budget
from deploykit.artifact.loaded import LoadedModel
from deploykit.compiler import compile_graph
from deploykit.errors import DeploykitError
from deploykit.graph.interface import model_interface
from deploykit.graph.metadata import Metadata
from deploykit.harness.verify_bundle import fp32_source
from deploykit.machines import Target, find_target
from deploykit.machines.systems.linux import LINUX
from deploykit.npu.offload import NpuPart, package
from deploykit.npu.precision import HostRun, build_region, lower_precisions
from deploykit.npu.runner import RegionRunner
from deploykit.npu.split import Placement, split
from deploykit.npu.toolkit import start_toolkit
from deploykit.samples import Arrays, Sample, Samples
from deploykit.support import progress


def offload(model: ir.Model, path: Path, target: Target, name: str, *, int16: bool, plain_ops: bool) -> NpuPart:
    """The toolkit quantizes in its own way, so a quantized model gives only its fp32 source, budget and samples."""
    platform = str(target.npu)
    if target.system is not LINUX:
        raise DeploykitError(
            f"target {target.name}: the NPU is supported on Linux only, because deploykit's test program for "
            f"{target.system.name} cannot load the NPU's runtime. Remove `npu` from the target file to use the CPU."
        )
    metadata = Metadata.of(model)
    if metadata.quantization is not None:
        try:
            model = fp32_source(metadata, path)
        except DeploykitError as error:
            raise DeploykitError(f"the NPU needs the fp32 model of {path}, but {error}. Quantize it again.") from error
    with start_toolkit(platform) as toolkit:
        parts = split(model, plain_ops)
        samples = _calibration(metadata, path, model) if parts.regions else "Nothing in this model suits the NPU."
        if isinstance(samples, str):
            regions = progress.track(parts.regions, "Compiling for the NPU")
            return package(parts, [build_region(toolkit, r) for r in regions], platform, name, samples)
        budget, run_on_host = Budget.recorded(metadata.quantization), _host_run(parts)
        precisions = ["int8", "int16"] if int16 else ["int8"]
        choices = lower_precisions(toolkit, parts.regions, precisions, model, samples, budget, run_on_host)
        return package(parts, choices, platform, name, "Precisions were chosen in the simulator, not on a board.")


def _calibration(metadata: Metadata, path: Path, model: ir.Model) -> Samples | str:
    """The samples to choose precisions with, or the reason for staying in fp16."""
    if metadata.quantization is None:
        return "It runs in fp16. To try int8, compile the file that `quantize` writes."
    if Budget.recorded(metadata.quantization).metric is not None:
        return "It runs in fp16, because the budget is a metric, and deploykit runs no code that a model names."
    if "calibration" not in metadata.data or not (data := path.parent / metadata.data["calibration"]).exists():
        return "It runs in fp16, because the calibration samples were not found."
    samples = Samples(data, model_interface(model))
    return samples if len(samples) > 1 else "It runs in fp16, because one calibration sample is too few to judge by."


def _host_run(parts: Placement) -> HostRun:
    """The same driver, built for this machine and called in this process."""
    with progress.working("Compiling for the simulator"):
        compiled = compile_graph(parts.model, find_target("host"), "simulated")
        model = LoadedModel(compiled, "simulated", Metadata.of(parts.model).stream)

    def run_on_host(runners: Sequence[RegionRunner], samples: Samples) -> Iterator[tuple[Sample, Arrays]]:
        model.external = lambda region, addresses: runners[region].run_in_place(addresses)
        with model.results(samples, "Simulating") as results:
            yield from results

    return run_on_host
