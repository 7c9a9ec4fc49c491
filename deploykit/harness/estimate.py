"""How long a call would take on a core that is not here: its trace on the core's pipeline, and then its caches."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Self

import numpy as np

from deploykit.compiler.compiled import SiteInfo
from deploykit.formats import FORMATS, PanelLayout, WeightFormat, format_for
from deploykit.formats.block_sparse import BlockSparse
from deploykit.harness.timing import Work, steps_in
from deploykit.harness.traces import Executed, Listing, TracedCall, Tracer, Visit
from deploykit.machines import Isa
from deploykit.machines.cores import Core, reuse_distances
from deploykit.samples import Samples
from deploykit.samples.audio import sound_seconds
from deploykit.samples.inference import Stream
from deploykit.support.units import counted

# What is listed of a stream, and of all samples, is bounded by its work, so that every run gives the same figures.
MOST_CALLS, STREAM_WORK, ALL_WORK = 256, 2e7, 4e8
PRODUCTS = ("dense", "recurrence")  # the kinds of kernel that read a matrix
# A firmware's instructions are all counted. Those of a kind of kernel that the trace did not reach are taken to need
# this many times the mean cycles, which covers the slowest product.
UNTRACED_CYCLES = 1.25


@dataclass(frozen=True)
class KernelEstimate:
    node: str
    kind: str
    precision: str
    cycles: int  # in one call of the model
    share: float
    waiting: float  # the share of those in which it waits for memory
    instructions: int
    multiply_adds: int

    def scaled(self, factor: float) -> Self:
        counts = {name: round(getattr(self, name) * factor) for name in ("cycles", "instructions", "multiply_adds")}
        return replace(self, **counts)


@dataclass(frozen=True)
class Estimate:
    """For the mean call, on one core. No board gave these figures."""

    core: str
    work: str  # the calls
    cycles: int
    most_cycles: int  # of the slowest call
    megahertz: float
    wait_states: int | None  # of flash, on a core that runs from it
    instructions: int
    most_instructions: int
    traced: float  # the share of the cycles that a trace of its own code gave. The rest is scaled from a trace
    steps_per_call: float
    sound_per_call: float  # seconds; 0 unless the model takes a waveform
    kernels: tuple[KernelEstimate, ...]  # the costliest first; empty without a profile

    seconds: float = field(init=False)
    steps_per_second: float = field(init=False)
    real_time: float | None = field(init=False)  # for sound: the share of its duration that the calls take
    needed_megahertz: float | None = field(init=False)  # the clock at which that share is 1

    def __post_init__(self) -> None:
        seconds = self.cycles / self.megahertz / 1e6
        real_time = seconds / self.sound_per_call if self.sound_per_call else None
        object.__setattr__(self, "seconds", seconds)
        object.__setattr__(self, "steps_per_second", self.steps_per_call / seconds)
        object.__setattr__(self, "real_time", real_time)
        object.__setattr__(self, "needed_megahertz", real_time and real_time * self.megahertz)

    def for_counts(self, instructions: int, most_instructions: int, work: Work) -> Self:
        """The same cycles for each instruction, for calls of which all were counted."""
        scale = instructions / self.instructions
        return replace(
            self,
            work=work.description,
            cycles=round(self.cycles * scale),
            most_cycles=round(
                max(self.most_cycles / self.most_instructions, self.cycles / self.instructions) * most_instructions
            ),
            instructions=instructions,
            most_instructions=most_instructions,
            steps_per_call=work.steps_per_call,
            sound_per_call=work.sound_per_call,
            kernels=tuple(each.scaled(scale) for each in self.kernels),
        )


def estimate_calls(tracer: Tracer, samples: Samples, core: Core, megahertz: float, isa: Isa | None = None) -> Estimate:
    """With `isa`, the traced code stands in for the same model's on that instruction set."""
    manifest, interface = tracer.manifest, samples.interface
    listed = list(_listed(tracer, samples))
    wanted = list(_with_new_calls(listed))
    expected = [each for _, listings in wanted for each in listings]
    traced = tracer.traced([stream for stream, _ in wanted], expected, core)
    rates = _Rates(manifest.sites, core, manifest.target.instructions, isa or manifest.target.instructions)
    for listing, call in zip(expected, traced, strict=False):
        rates.add(listing, call)

    listings = [each for _, listings in listed for each in listings]
    costs = {listing: _costs(listing, rates, manifest.sites, core) for listing in set(listings)}
    totals = np.array([costs[listing].sum(axis=0) for listing in listings])
    by_site = np.mean([costs[listing] for listing in listings], axis=0)
    instructions, cycles, _, _, from_trace = totals.mean(axis=0).tolist()
    calls = [call for stream, _ in listed for call in stream]
    return Estimate(
        core=core.name,
        work=f"{counted(len(calls), 'call')} of {counted(len(listed), 'sample')}",
        cycles=round(cycles),
        most_cycles=round(totals[:, 1].max()),
        megahertz=megahertz,
        wait_states=manifest.target.wait_states if core.flash_line else None,
        instructions=round(instructions),
        most_instructions=round(totals[:, 0].max()),
        traced=0 if rates.stands_in else round(from_trace / cycles, 6),
        steps_per_call=float(np.mean([steps_in(call, interface) for call in calls])),
        sound_per_call=float(np.mean([sound_seconds(call, interface) for call in calls])),
        kernels=_kernels(manifest.sites, by_site[:-1], cycles),
    )


def _listed(tracer: Tracer, samples: Samples) -> Iterator[tuple[Stream, list[Listing]]]:
    """The sample of middle size comes first, since a large model gets no further."""
    by_size = sorted(samples, key=lambda sample: sum(array.size for array in sample.arrays.values()))
    work = 0.0
    for sample in [by_size.pop(len(by_size) // 2), *by_size]:
        stream = list(islice(samples.interface.calls(sample.arrays), MOST_CALLS))
        listings = tracer.listed(stream, STREAM_WORK)
        yield stream[: len(listings)], listings
        if (work := work + sum(visit.work for listing in listings for visit in listing)) > ALL_WORK:
            return


def _with_new_calls(listed: Iterable[tuple[Stream, list[Listing]]]) -> Iterator[tuple[Stream, list[Listing]]]:
    """Each stream as far as its last call that is like no earlier one. A state of zeros may be quicker, so one more."""
    seen = set[Listing]()
    for stream, listings in listed:
        if new := set(listings) - seen:
            count = max(map(listings.index, new)) + 2
            yield stream[:count], listings[:count]
            seen |= new


class _Rates:
    """What a visit executes: what its like did in the trace or else, by its work, what its site or its kind did."""

    def __init__(self, sites: Sequence[SiteInfo], core: Core, traced_isa: Isa, isa: Isa) -> None:
        self._sites, self._core, self._traced_isa, self.isa = sites, core, traced_isa, isa
        self.stands_in = isa.name != traced_isa.name
        self._visits: dict[Visit, Executed] = {}
        self._drivers: dict[Listing, Executed] = {}
        # Instructions, cycles and work: of each site, of each kind of kernel, and under None of all.
        self._sums = defaultdict[Hashable, np.ndarray](lambda: np.zeros(3))
        self._code: dict[int, float] = {}
        # Instructions and cycles, with the visit in which the trace ends: of each kind and precision, and of all.
        self._paces = defaultdict[tuple[str, str] | None, np.ndarray](lambda: np.ones(2))

    def add(self, listing: Listing, call: TracedCall) -> None:
        self._paces[None] += call.whole[:2]
        if call.driver:
            self._drivers[listing] = call.driver
        elif len(call.kernels) < len(listing):
            site = self._sites[listing[len(call.kernels)].site]
            self._paces[site.kind, site.precision] += (np.array(call.whole) - np.sum(call.kernels, axis=0))[:2]
        for visit, executed in zip(listing, call.kernels, strict=False):
            self._visits[visit], self._code[visit.site], site = executed, executed.code, self._sites[visit.site]
            self._paces[site.kind, site.precision] += executed[:2]
            for key in (visit.site, site.kind, None):
                self._sums[key] += executed.instructions, executed.cycles, visit.work

    def is_traced(self, visit: Visit) -> bool:
        return visit in self._visits

    def of(self, visit: Visit) -> Executed:
        executed, site = self._visits.get(visit) or self._scaled(visit), self._sites[visit.site]
        if not self.stands_in:
            return executed
        if _is_product(visit, site):
            scale = self._price(visit, site, self.isa) / self._price(visit, site, self._traced_isa)
        else:  # wider vectors seldom speed these up
            scale = max(self._traced_isa.lanes / self.isa.lanes, 1)
        return Executed(executed.instructions * scale, executed.cycles * scale, executed.code)

    def _scaled(self, visit: Visit) -> Executed:
        site = self._sites[visit.site]
        key = next((key for key in (visit.site, site.kind, None) if key in self._sums), None)
        instructions, cycles, work = self._sums.get(key, np.ones(3))
        if key != visit.site and _is_product(visit, site):
            cycles, work = self._price(visit, site, self._traced_isa), visit.work
        if key != visit.site:
            instructions = cycles / self._cycles_per_instruction(site)
        return Executed(instructions * visit.work / work, cycles * visit.work / work, self._code.get(visit.site, 0))

    def _cycles_per_instruction(self, site: SiteInfo) -> float:
        is_traced = (site.kind, site.precision) in self._paces
        instructions, cycles = self._paces[(site.kind, site.precision) if is_traced else None]
        return cycles / instructions * (1 if is_traced or not self._core.flash_line else UNTRACED_CYCLES)

    def _price(self, visit: Visit, site: SiteInfo, isa: Isa) -> float:
        """The quantizer's."""
        format = _square_like(site, isa)
        passes, rows = (
            visit.bytes / site.weight_bytes,
            visit.multiply_adds / (format.layout.depth * format.layout.units),
        )
        return format.cost(replace(self._core, caches=()), passes, rows)

    def of_driver(self, listing: Listing) -> Executed:
        if listing in self._drivers or not self._drivers:
            return self._drivers.get(listing, Executed(0, 0, 0))
        like, driver = next(iter(self._drivers.items()))
        scale = len(listing) / max(len(like), 1)
        return Executed(driver.instructions * scale, driver.cycles * scale, driver.code)


def _costs(listing: Listing, rates: _Rates, sites: Sequence[SiteInfo], core: Core) -> np.ndarray:
    """For each site and then the driver: instructions, cycles, those spent waiting, multiply-adds, traced cycles."""
    executed, driver = [rates.of(visit) for visit in listing], rates.of_driver(listing)
    order = [visit.site for visit in listing]
    constants = {visit.site: min(visit.bytes, sites[visit.site].weight_bytes) for visit in listing}
    code = {site: each.code for site, each in zip(order, executed, strict=True)}
    costs = np.zeros((len(sites) + 1, 5))
    for visit, own, data_between, code_between in zip(
        listing, executed, reuse_distances(order, constants), reuse_distances(order, code), strict=True
    ):
        loading = _loading(visit, sites[visit.site], data_between, core, rates.isa)
        cycles = core.overlapped(own.cycles, loading) + core.fetching(own.code, own.code + code_between)
        traced = cycles * rates.is_traced(visit)
        costs[visit.site] += own.instructions, cycles, cycles - own.cycles, visit.multiply_adds, traced
    fetching = core.fetching(driver.code, driver.code + sum(code.values()))
    costs[-1] = driver.instructions, driver.cycles + fetching, fetching, 0, driver.cycles + fetching
    return costs


def _is_product(visit: Visit, site: SiteInfo) -> bool:
    return bool(visit.multiply_adds and site.weight_bytes and site.kind in PRODUCTS)


@lru_cache(maxsize=1024)
def _square_like(site: SiteInfo, isa: Isa) -> WeightFormat:
    """A square matrix of as many bytes. A pruned one counts as a smaller, dense one."""
    own = FORMATS[site.precision]
    precision = own.trial_kernel if issubclass(own, BlockSparse) else own.name
    side = math.sqrt(8 * site.weight_bytes / own.bits)
    return format_for(PanelLayout(precision, math.ceil(side), math.ceil(side / (4 * isa.lanes)), 4, 1, isa.lanes), isa)


def _loading(visit: Visit, site: SiteInfo, between: float, core: Core, isa: Isa) -> float:
    """The weights' first pass follows the other kernels, and any more follow each other.

    Within a pass, each tile of rows reads a panel again, which costs where no cache holds it.
    """
    first = min(visit.bytes, site.weight_bytes)
    if _is_product(visit, site):
        format = _square_like(site, isa)
        by_tiles = visit.multiply_adds * format.bits / 8 / min(format.most_rows, isa.tallest_tile)
        again = core.loading(max(by_tiles - visit.bytes, 0), format.panel.itemsize)
        return core.loading(first, first + between) + core.loading(visit.bytes - first, first) + again
    # Other tensors were written just before, and lie in RAM, which has no wait states.
    return core.loading(first, first + between) + core.loading(visit.bytes - first, visit.bytes) * (not core.flash_line)


def _kernels(sites: Sequence[SiteInfo], costs: np.ndarray, total: float) -> tuple[KernelEstimate, ...]:
    kernels = [
        KernelEstimate(
            site.node,
            site.kind,
            site.precision,
            cycles=round(cycles),
            share=cycles / total,
            waiting=waiting / cycles,
            instructions=round(instructions),
            multiply_adds=round(multiply_adds),
        )
        for site, (instructions, cycles, waiting, multiply_adds, _) in zip(sites, costs.tolist(), strict=True)
        if cycles
    ]
    return tuple(sorted(kernels, key=lambda kernel: -kernel.cycles))
