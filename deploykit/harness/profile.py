"""Each kernel's time, and how near it comes to the limits that the machine was measured to have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deploykit.compiler.compiled import SiteInfo
from deploykit.formats import FORMATS


@dataclass(frozen=True)
class Kernel:
    node: str
    kind: str
    precision: str
    seconds: float  # in one call of the model
    share: float
    multiply_adds_per_second: float
    bytes_per_second: float
    bound: str  # "arithmetic" or "bandwidth": the limit that would take longer
    of_limit: float  # that limit's time over the kernel's


@dataclass(frozen=True)
class Profile:
    kernels: tuple[Kernel, ...]  # the slowest first
    multiply_adds_per_second: dict[str, float]  # the machine's peaks, on one core
    bytes_per_second: dict[int, float]  # its read bandwidth, by the bytes of the working set


def profile_of(figures: dict[str, Any], sites: Sequence[SiteInfo]) -> Profile:
    """From the program's sums, which are in nanoseconds."""
    peaks = {name: figures["limits"][name] * 1e9 for name in ("fp32", "int8")}
    bandwidths = {level["bytes"]: level["bytes_per_ns"] * 1e9 for level in figures["limits"]["bandwidth"]}
    total = sum(sums["ns"] for sums in figures["sites"])
    kernels = []
    for site, sums in zip(sites, figures["sites"], strict=True):
        if not sums["ns"]:
            continue
        seconds, (peak, cost) = sums["ns"] / 1e9, FORMATS[site.precision].peak
        # The largest measured set that is no larger than the kernel's, so that the limit errs on the fast side.
        working_set = site.weight_bytes or sums["bytes"] / sums["count"]
        level = max((size for size in bandwidths if size <= working_set), default=min(bandwidths))
        least = {
            "arithmetic": sums["multiply_adds"] * cost / peaks[peak],
            "bandwidth": sums["bytes"] / bandwidths[level],
        }
        bound = max(least, key=least.__getitem__)
        kernels.append(
            Kernel(
                site.node,
                site.kind,
                site.precision,
                seconds=seconds / figures["calls"],
                share=sums["ns"] / total,
                multiply_adds_per_second=sums["multiply_adds"] / seconds,
                bytes_per_second=sums["bytes"] / seconds,
                bound=bound,
                of_limit=least[bound] / seconds,
            )
        )
    return Profile(tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)), peaks, bandwidths)
