from typing import TYPE_CHECKING

from deploykit.cli import printing

if TYPE_CHECKING:
    from deploykit.commands.targets import ListedTarget


def targets() -> None:
    """List the targets, and how each can be verified on this machine."""
    from deploykit.commands.targets import targets

    printing.show(targets(), _for_people)


def _for_people(listed: "list[ListedTarget]") -> None:
    rows = [(target.name, target.isa, target.verified_on or "a board only", target.description) for target in listed]
    printing.table(["target", "instructions", "verified on", "description"], rows)
    if any(target.missing for target in listed):
        printing.say("\n`deploykit doctor` says what the others need in order to be verified here.", "dim")
