from typing import TYPE_CHECKING

from deploykit.cli import printing
from deploykit.errors import DeploykitError

if TYPE_CHECKING:
    from deploykit.commands.doctor import Finding


def doctor() -> None:
    """Say what this machine lacks, and how to get it."""
    from deploykit.commands.doctor import doctor

    findings = doctor()
    printing.show(findings, _for_people)
    if missing := [finding.tool for finding in findings if finding.required and not finding.found]:
        raise DeploykitError(f"deploykit cannot work without {', '.join(missing)}.")


def _for_people(findings: "list[Finding]") -> None:
    rows = [(finding.tool, finding.needed_for, finding.found or "missing") for finding in findings]
    printing.table(["tool", "needed for", "found"], rows)
    for finding in findings:
        if finding.fix:
            printing.say(f"\n{finding.tool}: {finding.fix}", "red" if finding.required else "yellow")
