"""Each kernel's assembly, through a cache on disk.

Assembly is the form that can be renamed for an artifact, read by `llvm-mca`, and rid of the debug sections and the
weak half-float helpers that TVM adds to every module.
"""

import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

import platformdirs

from deploykit import progress
from deploykit.compiler.ir.kernel import Function
from deploykit.compiler.kernels.functions import build
from deploykit.compiler.kernels.tir import to_assembly
from deploykit.files import atomic_file
from deploykit.machines import Target

_PLACEHOLDER = "deploykit_kernel"
_SECTION = re.compile(r"^(?=\t\.(?:section|text)\b)", re.MULTILINE)
_UNWANTED_SECTION = re.compile(r"\t\.section\t\"?\.(debug_|text\.tvm\.fp16)")
_UNWANTED_LINE = re.compile(
    r"^\t\.(loc|file|cfi_sections|ident|fnstart|fnend|cantunwind|save|vsave|setfp|pad)\b.*\n", re.MULTILINE
)


def assemble(functions: Mapping[Function, str], target: Target) -> list[str]:
    """The functions under their symbols. The pieces can be joined into one file."""
    named = progress.track(functions.items(), "Generating kernels", len(functions))
    return [_cached(f, target).replace(_PLACEHOLDER, name).replace(".L", f".L{name}_") for f, name in named]


@cache
def _generator() -> str:
    """Changes whenever the code that generates kernels does."""
    package = Path(__file__).parents[2]
    parts = ("compiler/emitter.py", "compiler/ir/*.py", "compiler/kernels/**/*.py", "formats/*.py", "machines/**/*.py")
    sources = [path.read_bytes() for part in (*parts, "symbolic/*.py") for path in sorted(package.glob(part))]
    return _digest(version("apache-tvm"), *sources)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _cached(function: Function, target: Target) -> str:
    key = _digest(function, target.triple, target.cpu, target.isa)
    path = platformdirs.user_cache_path("deploykit") / "kernels" / _generator() / f"{key}.s"
    if path.exists():
        return path.read_text(encoding="utf-8")
    sections = _SECTION.split(to_assembly(build(function, target.instructions, _PLACEHOLDER), target))
    kept = "".join(section for section in sections if not _UNWANTED_SECTION.match(section))
    text = f"\t.hidden\t{_PLACEHOLDER}\n{_UNWANTED_LINE.sub('', kept)}"
    with atomic_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
    return text
