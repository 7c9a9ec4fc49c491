"""The README's chart: deploykit's speed as a multiple of the fastest peer's, as SVG."""

import math
from collections.abc import Iterator
from html import escape

from benchmarks.compare import Row

PANEL, LABELS, BARS = 440, 90, 170  # widths
TOP, ROW, BAR = 84, 32, 12  # heights
SERIES = {
    "int8": ("#1f6feb", "int8, over the fastest peer at any precision"),
    "fp32": ("#9ec5fe", "fp32, over the fastest peer in fp32"),
}


def chart(panels: dict[str, list[Row]], caption: str) -> str:
    bottom = TOP + ROW * max(map(len, panels.values()))
    width, height = PANEL * max(len(panels), 2), bottom + 44
    shapes = [
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        _text(16, 26, "deploykit's speed as a multiple of the fastest peer's, on one thread", size=15, bold=True),
        _text(16, height - 12, caption, size=10),
    ]
    for index, (colour, meaning) in enumerate(SERIES.values()):
        shapes += [_bar(16 + 300 * index, 37, BAR, colour), _text(34 + 300 * index, 47, meaning)]
    for index, (title, rows) in enumerate(panels.items()):
        shapes += _panel(16 + PANEL * index, title, rows)
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"'
    return "\n".join([f'{svg} font-family="sans-serif" fill="#1f2328">', *shapes, "</svg>", ""])


def _panel(left: int, title: str, rows: list[Row]) -> Iterator[str]:
    zero, bottom = left + LABELS, TOP + ROW * len(rows)
    scale = BARS / math.ceil(max(row.gain(precision)[0] for row in rows for precision in SERIES))
    yield _text(left, TOP - 10, title, bold=True)
    for number, row in enumerate(rows):
        top = TOP + ROW * number
        yield _text(left, top + BAR + 4, row.workload.name)
        for index, (precision, (colour, _)) in enumerate(SERIES.items()):
            (gain, peer), y = row.gain(precision), top + (BAR + 1) * index
            yield _bar(zero, y, gain * scale, colour)
            yield _text(zero + max(gain, 1) * scale + 5, y + BAR - 2, f"{gain:.1f}x {peer.name}", size=10)
    yield f'<path d="M{zero + scale:.1f} {TOP - 3}V{bottom}" stroke="#1f2328" stroke-dasharray="3 2"/>'
    yield _text(zero + scale - 6, bottom + 12, "1x", size=10)


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, size: int = 12, bold: bool = False) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{x:.1f}" y="{y}" font-size="{size}"{weight}>{escape(text)}</text>'
