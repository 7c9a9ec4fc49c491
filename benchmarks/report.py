"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from statistics import geometric_mean

from benchmarks.compare import Result, Row
from benchmarks.engines import ENGINES
from deploykit.machines import find_target, host
from deploykit.support.units import decibels, figure, percent, size

PRODUCTS = list(dict.fromkeys(engine.product for engine in ENGINES))
PACKAGES = {
    "LiteRT": "ai-edge-litert",
    "onnx2tf": "onnx2tf",
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "ncnn": "ncnn",
    "PyTorch": "torch",
}
# Each is deploykit's precision, and the one peer that it meets, if not all.
GAINS = {
    "int8 over the fastest peer": ("int8", None),
    "fp32 over the fastest in fp32": ("fp32", None),
    "int8 over LiteRT": ("int8", "LiteRT"),
    "int8 over ONNX Runtime": ("int8", "ONNX Runtime"),
}


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def machine() -> str:
    versions = ", ".join(f"{name} {version(package)}" for name, package in PACKAGES.items())
    return f"Measured on one core of {host().cpu_name()} ({find_target('host').isa}), with {versions}."


def summary(parts: dict[str, list[Row]]) -> str:
    lines = [[title, *(_gains(rows, *meeting) for meeting in GAINS.values())] for title, rows in parts.items()]
    return table(["Geometric mean (and least)", *GAINS], lines)


def _gains(rows: list[Row], precision: str, product: str | None) -> str:
    gains = [row.gain(precision, product)[0] for row in rows if product not in row.failures]
    among = f", on {len(gains)}" * (len(gains) < len(rows))
    return f"{geometric_mean(gains):.1f}x ({min(gains):.1f}x){among}" if gains else "-"


def times(rows: list[Row]) -> str:
    """Then why some peers have no time."""
    products = [product for product in PRODUCTS if any(product not in row.failures for row in rows)]
    lines = []
    for row in rows:
        cells = ["-" if product in row.failures else _times(row, product) for product in products]
        lines.append([row.workload.name, *cells, f"{row.gain('int8')[0]:.1f}x / {row.gain('fp32')[0]:.1f}x"])
    return "\n\n".join(filter(None, [table(["µs, int8 / fp32", *products, "Gain"], lines), _failures(rows)]))


def _times(row: Row, product: str) -> str:
    results = (row.result(product, fp32) for fp32 in (False, True))
    return " / ".join(figure(result.seconds * 1e6) if result else "-" for result in results)


def _failures(rows: list[Row]) -> str:
    names = defaultdict(list)
    for row in rows:
        for product, fault in row.failures.items():
            names[product, fault].append(row.workload.name)
    return "\n".join(
        f"- {product}, on {', '.join(names[product, fault])}: {fault}." for product, fault in sorted(names)
    )


def accuracies(rows: list[Row]) -> str:
    products = ("deploykit", "LiteRT", "ONNX Runtime", "OpenVINO")
    lines = [
        [row.workload.name, size(row.workload.onnx().stat().st_size)]
        + [_accuracy(row.result(product, fp32=False)) for product in products]
        for row in rows
    ]
    return table(["Accuracy, and size", "fp32 file", *products], lines)


def _accuracy(result: Result | None) -> str:
    if result is None:
        return "-"
    kept = percent(result.accuracy.agreement) if result.accuracy.snr is None else decibels(result.accuracy.snr)
    return kept if result.size is None else f"{kept}, {result.size:.2f}"
