"""Build an artifact's libraries and programs, and lay out its folder."""

import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from deploykit import __version__
from deploykit.artifact import binding
from deploykit.artifact.api import Api
from deploykit.artifact.manifest import VERIFY_FOLDER, Manifest, Memory, hash_files, write_manifest
from deploykit.artifact.self_test import SelfTest
from deploykit.artifact.toolchain import Toolchain, code_bytes
from deploykit.compiler.compiled import Compiled
from deploykit.machines import Target

_RUNNER = Path(__file__).parent / "runner"
# For the red zone, return addresses, and the leaf functions of libc and libm that a call may reach.
_STACK_MARGIN = 1024


class Offload(Protocol):
    """What the NPU stage adds. Its C defines NAME_npu_open, NAME_npu_close and NAME_npu_run."""

    @property
    def sources(self) -> Mapping[str, str]: ...
    @property
    def files(self) -> Mapping[str, bytes]: ...
    @property
    def report(self) -> dict[str, Any]: ...


def write_artifact(
    folder: Path,
    compiled: Compiled,
    target: Target,
    name: str,
    *,
    stream: str | None = None,
    self_test: SelfTest | None = None,
    npu: Offload | None = None,
) -> Manifest:
    api = Api(compiled, target, name, npu is not None)
    texts = {
        f"include/{name}.h": api.render("header.h"),
        f"lib/cmake/{name}/{name}Config.cmake": api.render("config.cmake"),
        f"lib/pkgconfig/{name}.pc": api.render("package.pc"),
        "example/main.c": api.render("example.c", sizes=_example_sizes(api, self_test)),
        # Not NAME.py, which for some names would hide a module that the binding imports.
        f"python/{name}_binding.py": Path(binding.__file__).read_text(encoding="utf-8"),
    }
    if api.threaded:
        texts[f"include/{name}_pool.h"] = api.render("pool.h")
    _write_files(folder, {path: text.encode() for path, text in texts.items()})
    if self_test:
        _write_files(folder, self_test.files(api.interface))

    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch:
        toolchain = Toolchain(target, Path(scratch))
        shutil.copytree(folder / "include", scratch, dirs_exist_ok=True)
        if npu:
            _write_files(toolchain.folder, npu.files)
            _write_files(folder, {path: data for path, data in npu.files.items() if path.startswith(VERIFY_FOLDER)})
        stack = _build(folder, toolchain, api, self_test, npu.sources if npu else {})

    memory = Memory(
        weights=len(compiled.weights),
        code=code_bytes(folder / f"lib/lib{name}.so"),
        state=api.state_bytes,
        stack=stack,
        workspace_limit=api.workspace_limit,
        workspace_formula=compiled.workspace_formula,
        buffers=compiled.buffers,
    )
    manifest = Manifest(
        deploykit=__version__,
        name=name,
        target=target,
        threads=compiled.threads,
        interface=api.interface.model_copy(update={"stream": stream}),
        memory=memory,
        sites=compiled.sites,
        npu=npu.report if npu else None,
        files=hash_files(folder, for_verify=False),
        verify_files=hash_files(folder, for_verify=True),
    )
    write_manifest(folder, manifest)
    return manifest


def _build(folder: Path, toolchain: Toolchain, api: Api, self_test: SelfTest | None, more: Mapping[str, str]) -> int:
    """Put the libraries and the runner in `folder`, and give the bytes of stack that a call can take."""
    name, compiled = api.name, api.compiled
    c_sources = {"driver.c": compiled.driver, "api.c": api.render("api.c"), **more}
    library_sources = {"kernels.s": compiled.assembly, **c_sources}
    runner_sources = {"profiled.c": api.render("profiled.c"), "model.c": api.render("model.c", self_test=self_test)}
    if api.threaded:
        runner_sources["pool.c"] = api.render("pool.c")
    shutil.copy(_RUNNER / "runner.h", toolchain.folder / "dk-runner.h")
    sources = library_sources | runner_sources
    with ThreadPoolExecutor() as workers:
        objects = dict(zip(sources, workers.map(toolchain.compile, sources, sources.values()), strict=True))
    library = [*(objects[file] for file in library_sources), toolchain.embed(f"{name}_weights", compiled.weights)]

    runner: list[str | Path] = [*sorted(_RUNNER.glob("*.c")), *(objects[file] for file in runner_sources), *library]
    isa = toolchain.target.isa.upper().replace("-", "_")
    made = {
        f"lib/lib{name}.a": toolchain.archive(f"lib{name}.a", library),
        f"lib/lib{name}.so": toolchain.link_shared(f"lib{name}.so", library),
        f"bin/{name}-run": toolchain.link_program(f"{name}-run", runner, f"-DDK_{isa}"),
    }
    if api.threaded:
        made[f"lib/lib{name}_pool.a"] = toolchain.archive(f"lib{name}_pool.a", [objects["pool.c"]])
        made[f"lib/{name}_pool.so"] = toolchain.link_shared(f"{name}_pool.so", [objects["pool.c"]])
    (folder / "bin").mkdir()
    for path, file in made.items():
        shutil.move(file, folder / path)
    return compiled.kernel_stack + sum(toolchain.stack_bytes(objects[file]) for file in c_sources) + _STACK_MARGIN


def _example_sizes(api: Api, self_test: SelfTest | None) -> list[int]:
    """Sizes that are known to fit the model, where there is a sample."""
    if self_test:
        return binding.check_inputs(api.interface.model_dump(), self_test.calls[0][0])[1]
    return [max(size.least, 1) for size in api.interface.sizes]


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
