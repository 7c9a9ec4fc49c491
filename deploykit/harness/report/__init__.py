"""report.json, and report.html, which is drawn from the same figures and loads nothing."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from deploykit.harness.report.axes import Axis
from deploykit.support import units

JSON, HTML = "report.json", "report.html"
_MARK = re.compile(rb'^\{\s*"deploykit":|<meta name="generator" content="deploykit')


def write(build: Any, as_json: Path, as_html: Path) -> None:
    """`build` is the result of the command of that name."""
    as_json.write_text(json.dumps(asdict(build), indent=2, default=str) + "\n")
    pages = Environment(
        loader=PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = units.size, units.duration, units.figure, units.counted, units.decibels, units.percent
    pages.filters |= {function.__name__: function for function in formats}
    pages.globals["Axis"] = Axis
    as_html.write_text(pages.get_template(HTML).render(build=build), encoding="utf-8", errors="replace")


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_MARK.search(file.read(500)))
