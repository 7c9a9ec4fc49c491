import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from deploykit.cli import options, printing
from deploykit.cli.npu import show_npu
from deploykit.support import units

if TYPE_CHECKING:
    from deploykit.commands.compile import CompiledArtifact


def compile(
    model: Annotated[Path | None, Argument(help="An ONNX file. Default: the last one made in build/.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder. Default: build/NAME, or build/NAME-TARGET.")
    ] = None,
    target: Annotated[str, Option(help="A name from `deploykit targets`, or a target file.")] = "host",
    name: Annotated[str | None, Option(help="The C API's prefix. Default: the recipe's, or the file's stem.")] = None,
    threads: Annotated[int, Option(help="Split large layers over this many cores.")] = 1,
    max_ram: options.MaxRam = None,
    dump: Annotated[Path | None, Option(help="Keep the graph after each phase in this folder.")] = None,
    keep_samples: options.KeepSamples = False,
    npu_int16: options.NpuInt16 = False,
    npu_plain_ops: options.NpuPlainOps = False,
) -> None:
    """Compile an ONNX model into a C library for a target."""
    from deploykit.commands.compile import compile

    result = compile(
        model,
        output,
        target=target,
        name=name,
        threads=threads,
        max_ram=max_ram,
        dump=dump,
        keep_samples=keep_samples,
        npu_int16=npu_int16,
        npu_plain_ops=npu_plain_ops,
    )
    for note in result.notes:
        printing.warn(f"{note}.")
    if result.threads < threads:
        printing.warn(f"the library uses {units.counted(result.threads, 'thread')}: no layer gains from more.")
    printing.show(result, _for_people)


def _for_people(result: "CompiledArtifact") -> None:
    printing.say(f"Compiled {result.model} for {result.target}: {result.artifact}", "bold")
    parts = f"{units.size(result.weights_bytes)} of weights, {units.size(result.code_bytes)} of code"
    rows = [
        ("header", result.artifact / "include" / f"{result.name}.h"),
        ("library", f"{units.size(result.library_bytes)}: {parts}"),
        ("workspace", _workspace(result)),
        *([("state", units.size(result.state_bytes))] if result.state_bytes else []),
        ("stack", f"up to {units.size(result.stack_bytes)}"),
    ]
    printing.table([], rows)
    if sample := result.sample_workspace:
        flags = shlex.join(word for name in sample.unlimited for word in ("--limit", f"{name}={sample.sizes[name]}"))
        printing.say(
            f"The workspace grows with {' and '.join(sample.unlimited)}. To give it a fixed size, state your largest "
            f"under [limit] in the recipe, or export with flags such as: {flags}"
        )
    if result.npu:
        show_npu(result.npu)


def _workspace(result: "CompiledArtifact") -> str:
    if sample := result.sample_workspace:
        return f"{units.size(sample.bytes)} for {_listed(sample.sizes)}"
    return units.size(result.workspace_bytes) + (f" at the limits: {_listed(result.limits)}" if result.limits else "")


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())
