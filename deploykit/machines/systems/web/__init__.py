"""Browsers and node: one .wasm that imports nothing, and an ES module around it."""

from __future__ import annotations

import re
import shutil
import zlib
from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.errors import DeploykitError
from deploykit.machines.isa.wasm import SIMD128, WASM32
from deploykit.machines.systems import libm
from deploykit.machines.systems.base import Emulator, Parts, Port, System
from deploykit.machines.systems.third_party import COMPILER_RT
from deploykit.machines.systems.web.objects import WasmObjects

if TYPE_CHECKING:
    from deploykit.machines import Target, Toolchain

_FOLDER = Path(__file__).parent
_PORT = Port(WASM32, "wasm32-unknown-unknown-wasm", "wasm32-freestanding", f"mvp{SIMD128.assembler_features}")
# What zig links in by itself: the compiler's helpers.
_IN_ZIG = re.compile(r"mem(cpy|move|set)|__\w+")
_TEXTS = {
    "js/NAME.js": "module.js",
    "js/NAME.d.ts": "module.d.ts",
    "js/package.json": "package.json",
    "js/NOTICES.txt": "NOTICES.txt",
    "bin/NAME-run.mjs": "runner.mjs",
}


def _js_array(dtype: str) -> str:
    """The typed array that onnxruntime-web uses for it."""
    unlike = {"float16": "Uint16", "bool": "Uint8", "int64": "BigInt64", "uint64": "BigUint64"}
    return f"{unlike.get(dtype, dtype.capitalize())}Array"


class Web(System):
    name = "WebAssembly"
    ports = {"wasm32-unknown-unknown": _PORT}  # noqa: RUF012
    objects = WasmObjects()
    templates = (_FOLDER,)
    c_flags = ("-fno-stack-protector", f"-I{libm.HEADERS}")
    library, runner = "js/NAME.wasm", "bin/NAME-run.mjs"
    linked_into_library = COMPILER_RT
    runner_is_c = False
    library_stack = 1024
    emulators = (("node", "verifying wasm32", "wasm32"),)

    def support_sources(self, kernels: str) -> dict[str, str]:
        return libm.sources_for(kernels)

    def provides(self, symbol: str) -> bool:
        return _IN_ZIG.fullmatch(symbol) is not None

    def package(self, toolchain: Toolchain, parts: Parts) -> dict[str, Path | str]:
        # A browser may keep one of the two files in its cache after the other has changed.
        interface = parts.render("interface.json").strip()
        fingerprint = zlib.crc32(interface.encode()) >> 1
        render = partial(parts.render, interface=interface, fingerprint=fingerprint, js_array=_js_array)
        files: dict[str, Path | str] = {path: render(template) for path, template in _TEXTS.items()}
        exports = toolchain.compile("exports.c", render("exports.c"))
        archive = toolchain.archive(f"lib{parts.name}.a", parts.objects)
        stack = f"-Wl,-z,stack-size={parts.stack + -parts.stack % 64}"
        wasm = toolchain.link_program("model.wasm", [exports, archive.name], stack)
        return files | {
            self.static_library: archive,
            self.library: wasm,
            "js/NAME.development.mjs": render("development.mjs", wasm=b64encode(wasm.read_bytes()).decode()),
        }

    def link_program(self, toolchain: Toolchain, file: str, inputs: Sequence[str | Path], *flags: str) -> None:
        toolchain.zig("cc", *toolchain.baseline(), "-O2", "-g0", "-s", "-Wl,--no-entry", *flags, *inputs, "-o", file)

    def emulator(self, target: Target) -> Emulator:
        if not (node := shutil.which("node")):
            raise DeploykitError(f"running {target.name} code needs Node.js 18 or later. Install it from nodejs.org.")
        return Emulator("node", [node], keeps_time=True)


WEB = Web()
