"""WebAssembly objects, and their assembly."""

import re
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from deploykit.machines.systems import libm

_DEBUG_LINE = re.compile(r"^\t\.(loc|file)\b.*\n", re.MULTILINE)
_END = "\tend_function\n"
_CUSTOM, _IMPORTS, _CODE, _DATA = 0, 2, 10, 11


class WasmObjects:
    archive_format = "gnu"

    def kernel(self, assembly: str, placeholder: str, symbol: str) -> str:
        text = _DEBUG_LINE.sub("", assembly[: assembly.index(_END)] + _END)
        return f"\t.hidden\t{symbol}\n" + libm.redirected(
            text.replace(placeholder, symbol).replace(".L", f".L{symbol}_")
        )

    def embedding(self, symbol: str, file: str) -> str:
        lines = [
            f'.section .rodata.{symbol},"",@',
            f".globl {symbol}",
            f".hidden {symbol}",
            ".p2align 6",
            f'{symbol}: .incbin "{file}"',
            f".size {symbol}, . - {symbol}",
        ]
        return "\n".join(lines) + "\n"

    def undefined_symbols(self, objects: Sequence[Path]) -> set[str]:
        """Functions alone. An object imports those that it calls, and its linking section names those that it has."""
        sections = [section for path in objects for section in _sections(path.read_bytes())]
        called = {name for kind, body in sections if kind == _IMPORTS for name in _imported_functions(body)}
        names = b"".join(body for kind, body in sections if kind == _CUSTOM and body.startswith(_name("linking")))
        return {name for name in called if _name(name) not in names}

    def code_bytes(self, objects: Sequence[Path]) -> int:
        sections = (section for path in objects for section in _sections(path.read_bytes()))
        return sum(len(body) for kind, body in sections if kind in (_CODE, _DATA))


def _name(text: str) -> bytes:
    """As it is stored, for one under 128 bytes."""
    return bytes([len(text)]) + text.encode()


def _number(data: BytesIO) -> int:
    """Seven bits to a byte, the low ones first."""
    (byte,) = data.read(1)
    return byte if byte < 128 else byte - 128 + 128 * _number(data)


def _sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    data = BytesIO(module[8:])
    while kind := data.read(1):
        yield kind[0], data.read(_number(data))


def _imported_functions(section: bytes) -> Iterator[str]:
    data = BytesIO(section)
    for _ in range(_number(data)):
        _, name = (data.read(_number(data)).decode() for _ in ("module", "field"))
        kind = _number(data)
        # A function's type, a table's type and limits, a memory's limits, or a global's type and mutability.
        for _ in range((1, 3, 2, 2)[kind]):
            _number(data)
        if kind == 0:
            yield name
