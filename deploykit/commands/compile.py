"""Compile an ONNX file into an artifact for one target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from deploykit import progress
from deploykit.accuracy.budget import DEFAULT_SNR
from deploykit.artifact.binding import check_inputs
from deploykit.artifact.fitting import ram_limit, write_within
from deploykit.artifact.manifest import VERIFY_FOLDER, Manifest
from deploykit.artifact.names import check_name, model_name
from deploykit.artifact.replacing import is_replaceable
from deploykit.artifact.self_test import choose_self_test
from deploykit.artifact.writer import write_artifact
from deploykit.compiler import compile_graph
from deploykit.compiler.compiled import Compiled
from deploykit.errors import DeploykitError
from deploykit.files import atomic_folder
from deploykit.frontends import naming, normalize
from deploykit.graph.files import load_model
from deploykit.harness.verify_bundle import Kept, Replayed, keep_reference
from deploykit.machines import Target, find_target
from deploykit.metadata import Metadata
from deploykit.npu.pipeline import offload
from deploykit.recipe.defaults import BUILD, latest_model

MAX_THREADS = 64


@dataclass(frozen=True)
class SampleWorkspace:
    """What the largest kept sample needs, where `workspace_bytes` is for limits that nobody chose."""

    bytes: int
    sizes: dict[str, int]
    unlimited: tuple[str, ...]  # the sizes that want a [limit]


@dataclass(frozen=True)
class CompiledArtifact:
    artifact: Path
    model: Path
    name: str
    target: str
    threads: int  # 1 when no layer was large enough to split
    weights_bytes: int
    code_bytes: int
    library_bytes: int
    state_bytes: int
    workspace_bytes: int  # with every size at its limit
    limits: dict[str, int]
    sample_workspace: SampleWorkspace | None
    stack_bytes: int
    npu: dict[str, Any] | None
    notes: tuple[str, ...]


def compile(
    model: str | Path | None = None,
    output: str | Path | None = None,
    *,
    target: str | Path | Target = "host",
    name: str | None = None,
    threads: int = 1,
    max_ram: str | int | None = None,
    dump: str | Path | None = None,
    npu_int16: bool = False,
    npu_plain_ops: bool = False,
) -> CompiledArtifact:
    """Compile anyone's ONNX file; with no `model`, the one that `export` or `quantize` left in build/.

    The artifact goes in `output`, or else in build/NAME for the host and build/NAME-TARGET for any other target.
    `max_ram` bounds the workspace, the state and the stack together, in bytes or as text such as "32kB".
    """
    chosen = target if isinstance(target, Target) else find_target(target)
    if not 1 <= threads <= MAX_THREADS:
        raise DeploykitError(f"--threads takes 1 to {MAX_THREADS}, not {threads}.")
    ram = ram_limit(max_ram, chosen)
    if threads > 1 and not chosen.system.has_threads:
        raise DeploykitError(f"libraries for {chosen.name} have one thread. Leave --threads out.")
    source = latest_model() if model is None else Path(model)
    with naming(str(source)):
        loaded = load_model(source)
        name = Metadata.of(loaded).name if name is None else name
    name = model_name(source.stem) if name is None else check_name(name)
    artifact = Path(output or BUILD / (name if chosen.name == "host" else f"{name}-{chosen.name}"))
    if source.resolve().is_relative_to(artifact.resolve()):
        raise DeploykitError(f"{artifact} is or holds the model, and would be replaced. Choose another output path.")

    notes: list[str] = []
    with naming(str(source)):
        graph = normalize(loaded, note=notes.append)
    with atomic_folder(artifact, is_replaceable) as folder:
        npu = offload(graph, source, chosen, name, int16=npu_int16, plain_ops=npu_plain_ops) if chosen.npu else None
        with progress.working(f"Compiling for {chosen.name}"):
            for_cpu = npu.model if npu else graph
            compile_within = partial(compile_graph, for_cpu, chosen, name, threads, Path(dump) if dump else None)
            compiled = compile_within(ram)
        with progress.working("Keeping samples to verify with"):
            kept = keep_reference(folder / VERIFY_FOLDER, graph, source, compiled.signature)
        with progress.working("Linking"):
            min_snr = Kept(folder).budget.min_snr
            # The NPU computes in fp16 at best, so it is not held to an fp32 model's bar.
            self_test = choose_self_test(kept, min(min_snr or 0, DEFAULT_SNR) if npu else min_snr)
            write = partial(
                write_artifact,
                folder,
                target=chosen,
                name=name,
                stream=Metadata.of(graph).stream,
                self_test=self_test,
                npu=npu,
            )
            compiled, manifest = write_within(ram, compiled, compile_within, write)

    return CompiledArtifact(
        artifact=artifact,
        model=source,
        name=name,
        target=chosen.name,
        threads=manifest.threads,
        weights_bytes=manifest.memory.weights,
        code_bytes=manifest.memory.code,
        library_bytes=(artifact / manifest.library).stat().st_size,
        state_bytes=manifest.memory.state,
        workspace_bytes=manifest.memory.workspace_limit,
        limits={size.name: size.limit for size in manifest.interface.sizes},
        sample_workspace=_sample_workspace(compiled, manifest, kept) if compiled.unlimited else None,
        stack_bytes=manifest.memory.stack,
        npu=manifest.npu,
        notes=tuple(notes),
    )


def _sample_workspace(compiled: Compiled, manifest: Manifest, kept: Sequence[Replayed]) -> SampleWorkspace:
    sizes, interface = manifest.interface.sizes, manifest.interface.model_dump()
    met = [check_inputs(interface, calls[0])[1] for calls, _ in kept]
    largest = max(met, key=compiled.workspace_for, default=[max(size.least, 1) for size in sizes])
    extra = manifest.memory.workspace_limit - compiled.workspace_limit  # what the C API adds
    by_name = {size.name: value for size, value in zip(sizes, largest, strict=True)}
    return SampleWorkspace(compiled.workspace_for(largest) + extra, by_name, compiled.unlimited)
