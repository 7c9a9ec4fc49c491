"""Print the manifest's account of what runs on the NPU."""

from typing import Any

from deploykit.cli import printing
from deploykit.support import units

MOST_CPU_ROWS = 10


def show_npu(report: dict[str, Any]) -> None:
    regions, left = report["regions"], report["cpu"]
    printing.say()
    printing.say(f"{report['share']:.1%} of the multiply-adds go to the NPU. {report['note']}", "bold")
    for index, region in enumerate(regions):
        weights, internal = units.size(region["weight_bytes"]), units.size(region["internal_bytes"])
        printing.say(f"\nRegion {index}: {weights} of weights and {internal} of working memory, by the toolkit's log")
        rows = [(layer["operator"], layer["place"], layer["dtype"], layer["name"]) for layer in region["layers"]]
        printing.table(["layer", "place", "type", "node"], rows)
    if left:
        shown = f", the largest {MOST_CPU_ROWS} of {len(left)}" if len(left) > MOST_CPU_ROWS else ""
        printing.say(f"\nProducts left on the CPU{shown}")
        rows = [(each["node"], each["operator"], f"{each['multiply_adds']:,}", each["reason"]) for each in left]
        printing.table(["node", "operator", "multiply-adds", "because"], rows[:MOST_CPU_ROWS])
