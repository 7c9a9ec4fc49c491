"""Hold an artifact to the RAM and the flash that it may take."""

from collections.abc import Callable

from deploykit.artifact.manifest import Manifest
from deploykit.compiler.compiled import Compiled
from deploykit.errors import DeploykitError
from deploykit.machines import Target
from deploykit.support.units import parse_size, size


def ram_limit(max_ram: str | int | None, target: Target) -> int | None:
    """The option's bytes, or else the target file's."""
    return target.ram if max_ram is None else parse_size(max_ram, "--max-ram")


def write_within(
    ram: int | None, compiled: Compiled, recompile: Callable[[int], Compiled], write: Callable[[Compiled], Manifest]
) -> tuple[Compiled, Manifest]:
    """The stack is known only once the library is built. If it tips the total over, smaller tiles make room for it.

    `recompile` takes the bytes that the workspace and the state may have.
    """
    if ram is not None and compiled.unlimited:
        raise DeploykitError(
            f"no amount of RAM is enough for every call: the workspace grows with {' and '.join(compiled.unlimited)}. "
            f"State your largest under [limit] in the recipe, or export with --limit {compiled.unlimited[0]}=NUMBER."
        )
    manifest = write(compiled)
    while ram is not None and (excess := manifest.memory.ram - ram) > 0:
        smaller = recompile(compiled.workspace_limit + manifest.memory.state - excess)
        if smaller.workspace_limit >= compiled.workspace_limit:
            raise _too_little_ram(ram, compiled, manifest)
        compiled, manifest = smaller, write(smaller)
    _check_flash(manifest)
    return compiled, manifest


def _too_little_ram(ram: int, compiled: Compiled, manifest: Manifest) -> DeploykitError:
    memory, largest = manifest.memory, compiled.largest_tensor
    parts = {"workspace": memory.workspace_limit, "state": memory.state, "stack": memory.stack}
    shares = ", ".join(f"{size(count)} of {part}" for part, count in parts.items() if count)
    cause = f" The largest is {largest.description}, at {size(largest.bytes)}." if largest else ""
    sizes = compiled.signature.sizes
    grows = [
        own.name
        for own in sizes
        if compiled.workspace_for([n.least if n is own else n.limit for n in sizes]) < compiled.workspace_limit
    ]
    shorter = f", or lower the [limit] of {' or '.join(grows)}" if grows else ""
    return DeploykitError(
        f"the model does not fit in {size(ram)} of RAM. With the smallest tiles it needs {memory.ram:,} bytes: "
        f"{shares}.{cause} Give it --max-ram {memory.ram}{shorter}."
    )


def _check_flash(manifest: Manifest) -> None:
    memory, target = manifest.memory, manifest.target
    if target.flash and memory.flash > target.flash:
        raise DeploykitError(
            f"the model does not fit in {target.name}'s {size(target.flash)} of flash. "
            f"It needs {memory.flash:,} bytes: {size(memory.weights)} of weights and {size(memory.code)} of code. "
            f"Give `quantize` or `build` the option --max-size {target.flash:d}."
        )
