"""What a call executes on an emulator that counts instructions, and the time that this suggests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deploykit.compiler.compiled import SiteInfo
from deploykit.harness.provenance import Provenance


@dataclass(frozen=True)
class KernelCount:
    node: str
    kind: str
    precision: str
    instructions: int  # in one call of the model
    share: float
    multiply_adds: int


@dataclass(frozen=True)
class Estimate:
    """For the mean call. No board gave these figures."""

    cycles_per_instruction: float
    cycles: int
    megahertz: float | None  # the target's
    seconds: float | None


@dataclass(frozen=True)
class Counts:
    place: Provenance
    instructions: int  # exact, in the mean call
    most_instructions: int
    estimate: Estimate
    kernels: tuple[KernelCount, ...]  # the costliest first; empty without a profile


def estimate_of(instructions: int, cycles_per_instruction: float, megahertz: float | None) -> Estimate:
    cycles = round(instructions * cycles_per_instruction)
    return Estimate(cycles_per_instruction, cycles, megahertz, cycles / megahertz / 1e6 if megahertz else None)


def kernel_counts(figures: dict[str, Any], sites: Sequence[SiteInfo]) -> tuple[KernelCount, ...]:
    """From the sums that the program's `profile` prints."""
    total, calls = sum(sums["instructions"] for sums in figures["sites"]), figures["calls"]
    kernels = [
        KernelCount(
            site.node,
            site.kind,
            site.precision,
            instructions=round(sums["instructions"] / calls),
            share=sums["instructions"] / total,
            multiply_adds=round(sums["multiply_adds"] / calls),
        )
        for site, sums in zip(sites, figures["sites"], strict=True)
        if sums["count"]
    ]
    return tuple(sorted(kernels, key=lambda kernel: -kernel.instructions))
