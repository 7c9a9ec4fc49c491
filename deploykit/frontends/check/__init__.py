"""The export check: hold an exported graph to its source, on real samples and where faults hide.

`thresholds` reads from the graph where its behaviour changes, and `trials` makes up inputs that cross those places.
`original` runs the source, and `judge` tells a fault from rounding by the measure in `difference`.
"""

from deploykit.frontends.check.decoders import PartCheck
from deploykit.frontends.check.graphs import check_chunks, check_results, check_valid
from deploykit.frontends.check.real_samples import check_on_samples
from deploykit.frontends.check.recordings import compare_with_recordings
from deploykit.frontends.check.source_check import ExportCheck

__all__ = [
    "ExportCheck",
    "PartCheck",
    "check_chunks",
    "check_on_samples",
    "check_results",
    "check_valid",
    "compare_with_recordings",
]
