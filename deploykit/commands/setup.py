"""Set up a tool that deploykit cannot ship."""

from dataclasses import dataclass
from pathlib import Path

from deploykit.errors import DeploykitError, suggestion
from deploykit.npu import environment
from deploykit.support import progress


@dataclass(frozen=True)
class SetUp:
    python: Path  # of the toolkit's environment
    changed: bool


def setup(tool: str, *, accept_licence: bool = False, python: str | Path | None = None) -> SetUp:
    """Install Rockchip's toolkit, "rknn", in an environment of its own, or use the one that `python` runs."""
    if tool.lower() != "rknn":
        raise DeploykitError(f"unknown tool {tool!r}. {suggestion(tool, ['rknn'])}")
    before = environment.chosen_python()
    if python is not None:
        chosen = environment.interpreter(Path(python))
    elif before:
        return SetUp(before, changed=False)
    else:
        base = environment.base_python()
        if not accept_licence:
            raise DeploykitError(
                f"Rockchip's toolkit has a proprietary licence: {environment.LICENCE}. "
                "If you accept it, run `deploykit setup rknn --accept-licence`."
            )
        with progress.working("Installing Rockchip's toolkit"):
            chosen = environment.install(base)
    environment.choose(chosen)
    return SetUp(chosen, changed=chosen != before)
