"""What the commands that take an artifact have in common."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os.path import realpath, relpath
from pathlib import Path
from typing import Self

import onnx_ir as ir

from deploykit.artifact.manifest import FILE, Manifest, is_artifact, read_manifest
from deploykit.errors import DeploykitError
from deploykit.harness.devices import Subprocess, open_device
from deploykit.harness.program import RunnerProgram, interface_of
from deploykit.harness.verify_bundle import VerifyBundle
from deploykit.machines import Target
from deploykit.recipe.defaults import BUILD
from deploykit.samples import Data, Samples


@dataclass(frozen=True)
class Artifact:
    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, folder: str | Path | None) -> Self:
        """With no folder, the one that was compiled into build/ last."""
        if folder is None:
            found = [path for path in BUILD.glob("[!.]*") if is_artifact(path)]
            if not found:
                raise DeploykitError(f"there is no artifact in {BUILD}. Name one, or run `deploykit compile` first.")
            folder = max(found, key=lambda path: (path / FILE).stat().st_mtime_ns)
        return cls(Path(folder), read_manifest(Path(folder)))

    def samples(self, data: Data | None) -> tuple[Samples, str]:
        """The samples in `data` or else the default ones, and what to call them."""
        interface = interface_of(self.manifest)
        if data is not None:
            return Samples(data, interface), _shortest(data) if isinstance(data, str | Path) else "the given samples"
        default = VerifyBundle(self.folder).default_samples(interface)
        return default.samples, default.description

    @contextmanager
    def program(self, device: str | None) -> Iterator[RunnerProgram]:
        with ExitStack() as stack:
            opened = stack.enter_context(open_device(self.folder, self.manifest, device))
            if self.manifest.target.npu and isinstance(opened, Subprocess):
                from deploykit.npu.simulator import simulated

                opened = stack.enter_context(simulated(self.folder, opened))
            yield RunnerProgram(self.manifest, opened)

    @contextmanager
    def rebuilt(self, model: ir.Model, target: Target) -> Iterator["Artifact"]:
        """A temporary artifact of another graph or target, with this one's name and threads."""
        from deploykit.artifact.temporary import temporary_artifact  # it loads TVM, which only this needs

        with temporary_artifact(model, target, self.manifest.name, self.manifest.threads) as (folder, manifest):
            yield Artifact(folder, manifest)


def _shortest(path: str | Path) -> str:
    return min(str(path), realpath(path), relpath(realpath(path)), key=len)
