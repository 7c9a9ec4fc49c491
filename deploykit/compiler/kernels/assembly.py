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
from deploykit.compiler.compiled import Machine
from deploykit.compiler.ir.kernel import Function
from deploykit.compiler.kernels.functions import build
from deploykit.compiler.kernels.isa import ISAS
from deploykit.compiler.kernels.tir import to_assembly
from deploykit.files import atomic_file

_PLACEHOLDER = "deploykit_kernel"
_SECTION = re.compile(r"^(?=\t\.(?:section|text)\b)", re.MULTILINE)
_UNWANTED_SECTION = re.compile(r"\t\.section\t\"?\.(debug_|text\.tvm\.fp16)")
_UNWANTED_LINE = re.compile(
    r"^\t\.(loc|file|cfi_sections|ident|fnstart|fnend|cantunwind|save|vsave|setfp|pad)\b.*\n", re.MULTILINE
)
# Each way in which a prologue takes stack, with the bytes for a match.
_STACK_USE = {
    r"\tpushq\t": lambda found: 8,
    r"\t(?:subq\t\$|andq\t\$-)(\d+), %rsp": lambda found: int(found[1]),
    r"\[sp, #-(\d+)\]!": lambda found: int(found[1]),
    r"\tsub(?:\.w|w)?\t\w+, sp, #(\d+)(, lsl #12)?": lambda found: int(found[1]) << (12 if found[2] else 0),
    r"\tv?push(?:\.w)?\t\{(.*)\}": lambda found: 8 * (found[1].count(",") + 1),
}
_RETURN_AND_RED_ZONE = 8 + 128


def assemble(functions: Mapping[Function, str], machine: Machine) -> list[str]:
    """The functions under their symbols. The pieces can be joined into one file."""
    named = progress.track(functions.items(), "Generating kernels", len(functions))
    return [_cached(f, machine).replace(_PLACEHOLDER, name).replace(".L", f".L{name}_") for f, name in named]


def stack_bytes(assembly: str) -> int:
    """An upper bound."""
    uses = (size(found) for pattern, size in _STACK_USE.items() for found in re.finditer(pattern, assembly))
    return _RETURN_AND_RED_ZONE + sum(uses)


@cache
def _generator() -> str:
    """Changes whenever the code that generates kernels does."""
    compiler = Path(__file__).parent.parent
    sources = [
        path.read_text(encoding="utf-8") for part in ("ir", "kernels") for path in sorted(compiler.glob(f"{part}/*.py"))
    ]
    return _digest(version("apache-tvm"), *sources)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _cached(function: Function, machine: Machine) -> str:
    path = platformdirs.user_cache_path("deploykit") / "kernels" / _generator() / f"{_digest(function, machine)}.s"
    if path.exists():
        return path.read_text(encoding="utf-8")
    isa = ISAS[machine.isa]
    sections = _SECTION.split(to_assembly(build(function, isa, _PLACEHOLDER), machine, isa.features))
    kept = "".join(section for section in sections if not _UNWANTED_SECTION.match(section))
    text = f"\t.hidden\t{_PLACEHOLDER}\n{_UNWANTED_LINE.sub('', kept)}"
    with atomic_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
    return text
