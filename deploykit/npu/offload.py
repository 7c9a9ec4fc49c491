"""What the NPU adds to an artifact: C, the .rknn models that it embeds, and a report for the manifest."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from deploykit.artifact.binding import LEAST_NPU_RUNTIME
from deploykit.graph.operators import RECURRENT
from deploykit.npu.bridge import digest
from deploykit.npu.partition import Region
from deploykit.npu.precision import Choice
from deploykit.npu.simulator import kept_files
from deploykit.npu.sources import model_file, regions_source
from deploykit.npu.split import Split
from deploykit.npu.toolkit import LoggedLayer


@dataclass(frozen=True)
class Offload:
    model: ir.Model  # for the CPU
    sources: dict[str, str]
    files: dict[str, bytes]
    report: dict[str, Any]


def package(split: Split, choices: Sequence[Choice], platform: str, name: str, note: str) -> Offload:
    files, regions = {}, []
    for index, (region, choice) in enumerate(zip(split.regions, choices, strict=True)):
        files[model_file(index)] = choice.built.rknn
        files |= kept_files(index, region.model, choice.calibration)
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
    return Offload(split.model, {"regions.c": regions_source(name, split.regions)}, files, report)


def _source_name(layer: LoggedLayer, region: Region) -> str:
    """The model's own name for the node. A layer that only changes a layout or a type may have none."""
    number = re.search(r"node(\d+)", layer.name)
    return region.names[int(number[1])] if number else ""


def board_advice(report: dict[str, Any]) -> str | None:
    """What to try when a board's results miss the budget."""
    layers = [layer for region in report["regions"] for layer in region["layers"]]
    if any(kind in layer["operator"] for layer in layers for kind in RECURRENT):
        return (
            "Users report that the NPU's own LSTM and GRU layers can pass the simulator and fail on a board. "
            "Compile with --npu-plain-ops, which uses plain operators instead."
        )
    if any(region["precision"] == "int16" for region in report["regions"]):
        return "Rockchip does not list int16 for this chip. Compile without --npu-int16."
    return None
