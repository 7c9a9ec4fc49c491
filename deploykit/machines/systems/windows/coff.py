"""COFF objects, and their assembly."""

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from deploykit.machines.systems import libm

# Behind the first function come TVM's half-float helpers, an export directive and debug data.
_AFTER_FUNCTION = re.compile(r"(\.Lfunc_end0:\n(?:\t\.seh_endproc\n)?).*", re.DOTALL)
_FILE_FLAGS = re.compile(r"\t\.def\t@feat\.00;.*?\n@feat\.00 = .*?\n", re.DOTALL)
_DEBUG_LINE = re.compile(r"^\t\.(loc|file|cv_\w+|cfi_sections)\b.*\n", re.MULTILINE)
_SYMBOL, _SECTION = struct.Struct("<8sIhHBB"), struct.Struct("<16xI16xI")
_EXTERNAL, _DISCARDED = 2, 0x02000800


class Coff:
    archive_format = "coff"

    def kernel(self, assembly: str, placeholder: str, symbol: str) -> str:
        text = _DEBUG_LINE.sub("", _FILE_FLAGS.sub("", _AFTER_FUNCTION.sub(r"\1", assembly)))
        return libm.redirected(text.replace(placeholder, symbol).replace(".L", f".L{symbol}_"))

    def embedding(self, symbol: str, file: str) -> str:
        return f'.section .rdata,"dr"\n.globl {symbol}\n.balign 64\n{symbol}: .incbin "{file}"\n'

    def defined_symbols(self, objects: Sequence[Path]) -> set[str]:
        return {name for path in objects for name, defined in _external_symbols(path.read_bytes()) if defined}

    def undefined_symbols(self, objects: Sequence[Path]) -> set[str]:
        named = {name for path in objects for name, _ in _external_symbols(path.read_bytes())}
        return named - self.defined_symbols(objects)

    def code_bytes(self, objects: Sequence[Path]) -> int:
        return sum(size for path in objects for size, flags in _sections(path.read_bytes()) if not flags & _DISCARDED)


def _sections(data: bytes) -> list[tuple[int, int]]:
    """Each one's size and flags."""
    (count,) = struct.unpack_from("<2xH", data)
    return list(_SECTION.iter_unpack(data[20 : 20 + count * _SECTION.size]))


def _external_symbols(data: bytes) -> Iterator[tuple[str, bool]]:
    """Each one's name, and whether it is defined here."""
    at, count = struct.unpack_from("<8xII", data)
    long_names = at + count * _SYMBOL.size
    while at < long_names:
        name, _, section, _, storage, extra_records = _SYMBOL.unpack_from(data, at)
        at += (1 + extra_records) * _SYMBOL.size
        if name.startswith(bytes(4)):
            start = long_names + int.from_bytes(name[4:], "little")
            name = data[start : data.index(0, start)]
        if storage == _EXTERNAL:
            yield name.rstrip(b"\0").decode(), section != 0
