"""What the NPU adds to an artifact: C, the .rknn models that it embeds, and a report for the manifest."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from deploykit.artifact.binding import LEAST_NPU_RUNTIME
from deploykit.graph.operators import RECURRENT
from deploykit.npu.bridge import digest
from deploykit.npu.partition import NpuRegion
from deploykit.npu.precision import CompiledRegion
from deploykit.npu.simulator import simulator_files
from deploykit.npu.sources import model_file, regions_source
from deploykit.npu.split import Placement
from deploykit.npu.toolkit import LoggedLayer


@dataclass(frozen=True)
class NpuPart:
    model: ir.Model  # for the CPU
    sources: dict[str, str]
    files: dict[str, bytes]
    report: dict[str, Any]


def package(split: Placement, choices: Sequence[CompiledRegion], platform: str, name: str, note: str) -> NpuPart:
    files, regions = {}, []
    for index, (region, choice) in enumerate(zip(split.regions, choices, strict=True)):
        files[model_file(index)] = choice.built.rknn
        files |= simulator_files(index, region.model, choice.calibration)
        regions.append(
            {
                "precision": choice.precision,
                "multiply_adds": region.work,
                "sha256": digest(choice.built.rknn),
                "file_bytes": len(choice.built.rknn),
                "weight_bytes": choice.built.weight_bytes,
                "internal_bytes": choice.built.internal_bytes,
                "layers": [asdict(layer) | {"name": _source_name(layer, region)} for layer in choice.built.layers],
            }
        )
    left = [asdict(product) for product in split.left]
    report = {"platform": platform, "share": split.share, "regions": regions, "cpu": left, "note": note}
    report["least_runtime"] = LEAST_NPU_RUNTIME
    source = regions_source(name, split.regions, [each.known_answer for each in choices], list(map(_way_out, regions)))
    return NpuPart(split.model, {"regions.c": source}, files, report)


def _source_name(layer: LoggedLayer, region: NpuRegion) -> str:
    """The model's own name for the node. A layer that only changes a layout or a type may have none."""
    number = re.search(r"node(\d+)", layer.name)
    return region.names[int(number[1])] if number else ""


def board_advice(report: dict[str, Any]) -> str | None:
    """What to try when a board's results miss the budget."""
    return next(filter(None, map(_suspect, report["regions"])), None)


def _suspect(region: dict[str, Any]) -> str | None:
    if any(kind in layer["operator"] for layer in region["layers"] for kind in RECURRENT):
        return "The NPU's own LSTM and GRU layers are known to fail on some boards. Compile with --npu-plain-ops."
    if region["precision"] == "int16":
        return "Rockchip does not list int16 for this chip. Compile without --npu-int16."
    return None


def _way_out(region: dict[str, Any]) -> str:
    return _suspect(region) or "Update librknnrt and the NPU's driver, or compile for the target without -npu."
