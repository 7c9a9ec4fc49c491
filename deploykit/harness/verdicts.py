"""What is said of an artifact, and how its fp32 model stands with the user's own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import onnx_ir as ir

from deploykit.frontends.check import compare_with_recordings
from deploykit.graph.metadata import Metadata
from deploykit.samples import Samples
from deploykit.support.units import counted

Verdict = Literal["PASS", "UNCHECKED", "FAIL"]
_WORST_FIRST: tuple[Verdict, ...] = ("FAIL", "UNCHECKED", "PASS")


def verdict_of(failures: Iterable[str], unchecked: Iterable[str]) -> Verdict:
    if any(failures):
        return "FAIL"
    return "UNCHECKED" if any(unchecked) else "PASS"


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


@dataclass(frozen=True)
class Fidelity:
    """Of the fp32 model to its source."""

    description: str
    on_real_samples: bool
    failures: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    @classmethod
    def of(cls, fp32: ir.Model, sets: Iterable[Samples]) -> Self:
        """A recording among `sets` counts before one that `export` saw. No recording holds a decoder's results."""
        metadata = Metadata.of(fp32)
        exported = metadata.source_check
        recorded = compare_with_recordings(fp32, exported, () if metadata.decode else sets)
        if fault := recorded.fault if recorded.samples else exported.recording_fault:
            return cls("The fp32 model does not give the recorded results.", True, failures=(fault,))
        count = recorded.samples or exported.recorded
        as_recorded = [f"the recorded results of {counted(count, 'sample')}"] if count else []
        if exported.unchecked and not count:
            reason = f"the fp32 model could not be compared with its source: {exported.unchecked}"
            return cls("The fp32 model was not compared with its source.", False, unchecked=(reason,))
        inputs = counted(exported.samples, "real sample") if exported.samples else "made-up inputs"
        as_source = [] if exported.unchecked else [f"its source's results on {inputs}"]
        return cls(f"The fp32 model gave {', and '.join(as_source + as_recorded)}.", bool(exported.samples or count))
