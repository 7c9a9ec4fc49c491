"""Results as Markdown."""

import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benchmarks.compare import Result, Row
from benchmarks.engines import ENGINES
from deploykit.accuracy import Accuracy
from deploykit.support.units import duration

PRECISIONS = ("int8", "fp32")
EXACT_SNR = 90


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def machine() -> str:
    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino", "ncnn", "torch"))
    return f"Measured on the host, {cpu[1] if cpu else platform.machine()}, with {versions}."


def comparison(rows: list[Row]) -> str:
    """Times and accuracies, then the gains over the fastest peers, then why some peers have no time."""
    names = [engine.name for engine in ENGINES if any(engine.name in row.results for row in rows)]
    lines = [
        [row.name, *(_cell(row.results.get(name)) for name in names), *(f"{row.gain(p)[0]:.1f}x" for p in PRECISIONS)]
        for row in rows
    ]
    headings = ["", *names, *(f"{precision} gain" for precision in PRECISIONS)]
    against = {
        "int8 over the fastest peer": [row.gain("int8")[0] for row in rows],
        "fp32 over the fastest fp32 peer": [row.gain("fp32")[0] for row in rows],
        "int8 over ONNX Runtime's faster mode": [_over_onnxruntime(row) for row in rows],
    }
    gains = [[label, f"{geometric_mean(values):.2f}x", f"{min(values):.2f}x"] for label, values in against.items()]
    parts = [table(headings, lines), table(["deploykit's speed", "Geometric mean", "Least"], gains), _failures(rows)]
    return "\n\n".join(filter(None, parts))


def _over_onnxruntime(row: Row) -> float:
    theirs = min(result.seconds for result in row.results.values() if result.engine.product == "ONNX Runtime")
    return theirs / row.results["deploykit int8"].seconds


def _cell(result: Result | None) -> str:
    return "-" if result is None else with_accuracy(duration(result.seconds), result.accuracy)


def with_accuracy(figure: str, accuracy: Accuracy) -> str:
    if accuracy.snr is None:
        return figure if accuracy.agreement == 1 else f"{figure} ({accuracy.agreement:.1%})"
    return figure if accuracy.snr >= EXACT_SNR else f"{figure} ({accuracy.snr:.0f} dB)"


def _failures(rows: list[Row]) -> str:
    names = defaultdict(list)
    for row in rows:
        for engine, fault in row.failures.items():
            names[engine, fault].append(row.name)
    return "\n".join(f"- {engine}, on {', '.join(names[engine, fault])}: {fault}" for engine, fault in sorted(names))
