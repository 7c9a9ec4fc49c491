"""The samples and results that travel with an artifact, for `NAME-run --self-test`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import islice

from deploykit.artifact.manifest import Interface
from deploykit.artifact.protocol import Tensors, write_calls, write_results

MAX_SAMPLES = 8
# The first call is kept whatever its size.
MAX_BYTES = 1 << 18
# The test is for a device that computes wrongly, and has few samples, so it asks much less than `verify` does.
_MARGIN_DB, _LEAST_SNR = 12.0, 3.0
# Above this SNR, a token hardly ever changes. Below it, one change alters the rest of a long sequence, so only the
# start of each is compared.
_EXACT_SNR, _SEQUENCE_START = 40.0, 8


@dataclass(frozen=True)
class SelfTest:
    calls: list[Sequence[Tensors]]
    results: list[Sequence[Tensors]]
    min_snr: float  # of a float output
    min_agreement: float  # the share of an integer output's values that must be equal
    leading_values: int  # how many of them are compared in each call; 0 for all

    def files(self, interface: Interface) -> dict[str, bytes]:
        calls, results = BytesIO(), BytesIO()
        write_calls(calls, interface, self.calls)
        write_results(results, interface, self.results)
        return {"self-test/calls.bin": calls.getvalue(), "self-test/results.bin": results.getvalue()}


def choose_self_test(
    samples: Iterable[tuple[Sequence[Tensors], Sequence[Tensors]]], budget_snr: float | None
) -> SelfTest | None:
    """The first of the samples, each given as its calls and the fp32 model's results. A long stream is cut short."""
    kept_calls, kept_results, size = [], [], 0
    for calls, results in islice(samples, MAX_SAMPLES):
        count = 0
        while count < len(calls) and size < MAX_BYTES:
            size += sum(array.nbytes for array in (*calls[count].values(), *results[count].values()))
            count += 1
        if count:
            kept_calls.append(calls[:count])
            kept_results.append(results[:count])
    min_snr = max((budget_snr or 0) - _MARGIN_DB, _LEAST_SNR)
    integer_bars = (0.9, 0) if min_snr > _EXACT_SNR else (0.5, _SEQUENCE_START)
    return SelfTest(kept_calls, kept_results, min_snr, *integer_bars) if kept_calls else None
