"""How much accuracy a model may lose."""

import math
import runpy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from deploykit.accuracy.comparison import Accuracy, Comparison, Metric
from deploykit.accuracy.meters import OutputAccuracy
from deploykit.errors import DeploykitError, stage
from deploykit.samples import Interface

DEFAULT_SNR, DEFAULT_AGREEMENT = 25.0, 0.98
FLOAT_SNR, FLOAT_AGREEMENT = 60.0, 0.995
# A channel, quiet passages or a sample may fall this far under the SNR, and never need more than the cap.
LOCAL_ALLOWANCE, LOCAL_CAP = 10.0, 30.0
# Under these, argmax labels have collapsed, and one sample's integers are ruined.
COLLAPSED_AGREEMENT, RUINED_AGREEMENT = 0.9, 0.5
# A budget that is lowered to fit a size lies this far under the measured SNR, and never goes below these.
LOWERED_MARGIN, LEAST_LOWERED_SNR, LEAST_LOWERED_AGREEMENT = 3.0, 6.0, 0.5


@dataclass(frozen=True)
class Budget:
    """A bar that is None does not apply."""

    min_snr: float | None = DEFAULT_SNR
    # Holds the integer outputs. With `labels`, a model that has none is held to it by its argmax.
    min_agreement: float | None = DEFAULT_AGREEMENT
    labels: bool = False
    metric: str | Metric | None = None  # a function, or "file.py:function"
    max_drop: float | None = None
    lowered: bool = False  # from the default, to what a model that had to fit in a size can keep

    @classmethod
    def stated(
        cls,
        min_snr: float | None = None,
        min_agreement: float | None = None,
        metric: str | Metric | None = None,
        max_drop: float | None = None,
    ) -> Self:
        """The user's options. A stated agreement or metric takes the place of the default SNR."""
        if (metric is None) != (max_drop is None):
            raise DeploykitError("--metric and --max-drop go together: a function, and how far its mean may fall.")
        if not all(math.isfinite(bar) for bar in (min_snr, max_drop) if bar is not None):
            raise DeploykitError("--min-snr and --max-drop must be finite numbers.")
        if min_agreement is not None and not 0 <= min_agreement <= 1:
            raise DeploykitError(f"--min-agreement is a share from 0 to 1, such as 0.98, not {min_agreement:g}.")
        if min_agreement is not None or metric is not None:
            return cls(min_snr, min_agreement, min_agreement is not None, metric, max_drop)
        return cls(DEFAULT_SNR if min_snr is None else min_snr)

    @classmethod
    def recorded(cls, quantization: dict[str, Any] | None) -> Self:
        """The budget in `Metadata.quantization`. A model that was never quantized may differ only by rounding."""
        if quantization is None:
            return cls(FLOAT_SNR, FLOAT_AGREEMENT)
        return cls(**quantization.get("budget", {}))

    def lowered_to(self, accuracy: Accuracy) -> Self:
        """The bars that a model of this accuracy can be held to on other samples, where these are too high."""
        floats = [output for output in accuracy.outputs if output.snr is not None]
        local = [snr for output in floats for snr in output.local_snrs if snr is not None]
        snr = min([accuracy.snr or 0, *(each + LOCAL_ALLOWANCE for each in local)])
        bars = self
        if floats and self.min_snr is not None and snr - LOWERED_MARGIN < self.min_snr:
            bars = replace(bars, min_snr=max(math.floor(snr - LOWERED_MARGIN), LEAST_LOWERED_SNR), lowered=True)
        if len(floats) < len(accuracy.outputs) and self.min_agreement is not None:
            # Twice the share that changed, and what so few samples cannot rule out.
            changed = 2 * (1 - (accuracy.agreement or 0)) + 3 / accuracy.samples
            if (agreement := max(math.floor(100 * (1 - changed)) / 100, LEAST_LOWERED_AGREEMENT)) < self.min_agreement:
                bars = replace(bars, min_agreement=agreement, lowered=True)
        return bars

    def record(self) -> dict[str, Any]:
        """What belongs under "budget" in `Metadata.quantization`."""
        metric = getattr(self.metric, "__name__", "a function") if callable(self.metric) else self.metric
        return vars(self) | {"metric": metric}

    @property
    def min_local_snr(self) -> float | None:
        """The bar for each channel, and for quiet passages."""
        return None if self.min_snr is None else min(self.min_snr - LOCAL_ALLOWANCE, LOCAL_CAP)

    def loaded_metric(self) -> Metric | None:
        return _load_metric(self.metric) if isinstance(self.metric, str) else self.metric

    def comparison(self, sequences: bool = False, interface: Interface | None = None) -> Comparison:
        """An empty comparison that measures all that this budget needs."""
        return Comparison(sequences, self.loaded_metric(), interface)

    def failures(self, accuracy: Accuracy) -> list[str]:
        """A sentence for each bar that is missed."""
        missed = []
        by_argmax = self.labels and all(output.snr is not None for output in accuracy.outputs)
        if by_argmax and accuracy.agreement is None and not any(output.broken for output in accuracy.outputs):
            raise DeploykitError("no output has sequences or labels to agree on. Use --min-snr or --metric.")
        for output in accuracy.outputs:
            name, snr, agreement = repr(output.name), output.snr, output.agreement
            if output.broken:
                missed.append(f"{name} has a wrong shape, NaN or infinity in {output.broken} sample(s)")
            elif snr is not None and self.min_snr is not None and snr < self.min_snr:
                missed.append(f"{name} has an SNR of {snr:.1f} dB, under {self.min_snr:g} dB")
            else:
                missed += self._local_failures(output)
            if (snr is None or by_argmax) and agreement is not None and agreement < (self.min_agreement or 0):
                missed.append(f"{name} has {agreement:.2%} agreement, under {self.min_agreement:.2%}")
        before, after = accuracy.reference_metric, accuracy.metric
        if self.max_drop is not None and before is not None and after is not None and before - after > self.max_drop:
            missed.append(f"the metric falls from {before:.4g} to {after:.4g}, by more than {self.max_drop:g}")
        return missed

    def _local_failures(self, output: OutputAccuracy) -> Iterator[str]:
        if (bar := self.min_local_snr) is None:
            return
        if (channel := output.worst_channel) and channel.snr < bar:
            yield f"{channel} of {output.name!r} has an SNR of {channel.snr:.1f} dB, under {bar:g} dB"
        if output.quiet_snr is not None and output.quiet_snr < bar:
            yield f"quiet passages of {output.name!r} have an SNR of {output.quiet_snr:.1f} dB, under {bar:g} dB"

    def warnings(self, accuracy: Accuracy) -> Iterator[str]:
        """What the user should know even if every bar is kept."""
        if self.lowered:
            yield (
                f"To fit in --max-size, the budget was lowered from the default to {self.describe(accuracy)}. "
                "Check your task's own score, with --metric."
            )
        bar = DEFAULT_SNR - LOCAL_ALLOWANCE if self.min_local_snr is None else self.min_local_snr
        for output in accuracy.outputs:
            name = repr(output.name)
            if ruined := _ruined_samples(output, bar):
                yield (
                    f"{name} is far worse on some samples than on the rest: {', '.join(ruined)}. Look in them for "
                    "values unlike the calibration samples', such as a code for a missing reading."
                )
            if output.loud_sample:
                yield (
                    f"Sample {output.loud_sample} holds nearly all the signal of {name}, so its SNR says little "
                    "about the other samples. Measure again without it."
                )
            if output.snr is not None and _has_collapsed(output) and not self.labels:
                yield (
                    f"The argmax of {name} agrees with fp32's only {output.agreement:.1%} of the time. "
                    "If these are scores over classes, quantize with --min-agreement."
                )

    def describe(self, accuracy: Accuracy) -> str:
        """The bars that apply to these outputs."""
        integers = any(output.snr is None for output in accuracy.outputs)
        bars = []
        if self.min_snr is not None and accuracy.snr is not None:
            bars.append(f"SNR of at least {self.min_snr:g} dB")
        if self.min_agreement is not None and (integers or self.labels):
            bars.append(f"agreement of at least {self.min_agreement * 100:g}%")
        if self.max_drop is not None:
            bars.append(f"a drop in the metric of at most {self.max_drop:g}")
        return " and ".join(bars)


def _has_collapsed(output: OutputAccuracy) -> bool:
    """Among a handful of labels, one or two near ties are no collapse."""
    if output.agreement is None or output.agreement >= COLLAPSED_AGREEMENT:
        return False
    return output.agreement <= RUINED_AGREEMENT or round((1 - output.agreement) * output.labels) > 2


def _ruined_samples(output: OutputAccuracy, bar: float) -> list[str]:
    """Those under the bar, in an output that is otherwise above it."""
    ruined = []
    for sample in output.worst_samples:
        if sample.snr is not None and sample.snr < bar <= (output.snr or 0):
            ruined.append(f"sample {sample.name} ({sample.snr:.1f} dB)")
        elif sample.agreement is not None and sample.agreement < RUINED_AGREEMENT <= (output.agreement or 0):
            ruined.append(f"sample {sample.name} ({sample.agreement:.0%} agreement)")
    return ruined


def _load_metric(source: str) -> Metric:
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise DeploykitError(f"the metric {source!r} names no file. Write it as file.py:function.")
    with stage(f"running {file}"):
        function = runpy.run_path(file).get(name)
    if not callable(function):
        raise DeploykitError(f"{file} has no function {name!r}. Define `{name}(sample, results) -> float`.")
    return function
