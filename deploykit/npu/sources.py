"""The C that calls the NPU."""

import math
from collections.abc import Sequence
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PackageLoader, StrictUndefined

from deploykit.artifact.binding import LEAST_NPU_RUNTIME
from deploykit.machines.systems.linux import LINUX
from deploykit.npu import made_up
from deploykit.npu.made_up import KnownAnswer
from deploykit.npu.partition import NpuRegion
from deploykit.npu.toolkit import shapes

_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("deploykit.npu"), FileSystemLoader(LINUX.templates)]),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["c_float"] = lambda x: "NAN" if math.isnan(x) else f"{x:.8e}f"


def render(file: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{file}.j2").render(values, least_runtime=LEAST_NPU_RUNTIME)


def model_file(index: int) -> str:
    """Where `regions_source` looks for a region's .rknn model."""
    return f"region{index}.rknn"


def regions_source(
    name: str, regions: Sequence[NpuRegion], answers: Sequence[KnownAnswer], advice: Sequence[str]
) -> str:
    """Defines NAME_npu_open, NAME_npu_run and NAME_npu_close. `advice` is for a region that gives a wrong answer."""
    table = [
        {
            "file": model_file(index),
            "inputs": len(graph.inputs),
            "outputs": len(graph.outputs),
            "elements": [math.prod(shape) for shape in shapes([*graph.inputs, *graph.outputs])],
            "answer": answers[index],
            "advice": advice[index],
        }
        for index, graph in enumerate(region.model.graph for region in regions)
    ]
    return render("regions.c", name=name, regions=table, made_up=made_up)
