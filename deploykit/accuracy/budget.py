"""How much accuracy a model may lose."""

import math
import runpy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from deploykit.accuracy.comparison import Accuracy, Comparison, Metric
from deploykit.accuracy.meters import OutputAccuracy, SampleAccuracy
from deploykit.errors import DeploykitError, stage
from deploykit.samples import Interface

DEFAULT_SNR, DEFAULT_AGREEMENT = 25.0, 0.98
FLOAT_SNR, FLOAT_AGREEMENT = 60.0, 0.995
# A channel, quiet passages or a sample may fall this far under the SNR, and never need more than the cap.
LOCAL_ALLOWANCE, LOCAL_CAP = 10.0, 30.0
# Silence stays this much further under a sound's usual level than the error does, and never needs more than the cap.
SILENCE_DEPTH, SILENCE_CAP = 35.0, 60.0
# Past this share of clear changes, argmax labels have collapsed. A lower SNR than the default allows as many more.
COLLAPSED_SHARE, FEWEST_COLLAPSED = 0.1, 3
# One sample's integers are ruined when over half have changed, and over so many times the share that may.
RUINED_AGREEMENT, RUINED_RATIO = 0.5, 10
SUGGESTED_MARGIN = 3.0  # dB that a suggested budget lies under what was measured


@dataclass(frozen=True)
class Budget:
    """A bar that is None does not apply."""

    min_snr: float | None = DEFAULT_SNR
    # Holds the integer outputs. With `labels`, a model that has none is held to it by its argmax.
    min_agreement: float | None = DEFAULT_AGREEMENT
    labels: bool = False
    metric: str | Metric | None = None  # a function, or "file.py:function"
    max_drop: float | None = None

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
        return cls.from_record(quantization.get("budget", {}))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """The inverse of `record`. Earlier releases lowered the default budget to fit a size. That is undone."""
        bars = dict(record)
        return cls() if bars.pop("lowered", False) else cls(**bars)

    def options_kept_by(self, accuracies: Sequence[Accuracy]) -> str | None:
        """The options for a budget that a model of these accuracies should keep on other samples too, if any."""
        outputs = [output for accuracy in accuracies for output in accuracy.outputs]
        min_snr = min_agreement = None
        if floats := [output for output in outputs if output.snr is not None]:
            highest = math.floor(min(map(_highest_bar, floats)) - SUGGESTED_MARGIN)
            min_snr = min(highest, DEFAULT_SNR if self.min_snr is None else self.min_snr)
        if len(floats) < len(outputs) or self.labels:
            # Twice the share that changed, and what so few samples cannot rule out.
            changed = max(2 * (1 - (each.agreement or 0)) + 3 / each.samples for each in accuracies)
            min_agreement = min(max(math.floor(100 * (1 - changed)), 0) / 100, self.min_agreement or DEFAULT_AGREEMENT)
        if (min_snr or 0) < 0 or any(map(self.stated(min_snr, min_agreement).failures, accuracies)):
            return None
        bars = {"--min-snr": min_snr, "--min-agreement": min_agreement}
        return " ".join(f"{option} {bar:g}" for option, bar in bars.items() if bar is not None)

    def record(self) -> dict[str, Any]:
        """What belongs under "budget" in `Metadata.quantization`."""
        metric = getattr(self.metric, "__name__", "a function") if callable(self.metric) else self.metric
        return vars(self) | {"metric": metric}

    @property
    def min_local_snr(self) -> float | None:
        """The bar for each channel, for quiet passages and for each sample."""
        return None if self.min_snr is None else min(self.min_snr - LOCAL_ALLOWANCE, LOCAL_CAP)

    @property
    def min_silence_snr(self) -> float:
        return SILENCE_CAP if self.min_snr is None else min(self.min_snr + SILENCE_DEPTH, SILENCE_CAP)

    @property
    def max_clear_changes(self) -> float:
        """The share of a float output's argmax labels that may. A stated agreement or metric takes its place."""
        if self.labels or self.min_snr is None or self.metric is not None:
            return math.inf
        return COLLAPSED_SHARE * 10 ** (np.clip(DEFAULT_SNR - self.min_snr, 0, 100) / 20)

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
        if ruined := [f"sample {sample}" for sample in self.ruined_samples(output)]:
            yield (
                f"{output.name!r} is ruined in {', '.join(ruined)}: look there for values unlike the calibration "
                "samples', such as a code for a missing reading"
            )
        if self._has_collapsed(output):
            yield (
                f"the argmax of {output.name!r} agrees with fp32's only {output.agreement:.1%} of the time (if these "
                "are no scores over classes, state --min-agreement 0 beside --min-snr)"
            )
        if output.silence_snr is not None and output.silence_snr < self.min_silence_snr:
            yield (
                f"on silence, {output.name!r} hums {output.silence_snr:.1f} dB under its usual level, "
                f"where {self.min_silence_snr:g} dB is the least"
            )
        if (bar := self.min_local_snr) is None:
            return
        if (channel := output.worst_channel) and channel.snr < bar:
            yield f"{channel} of {output.name!r} has an SNR of {channel.snr:.1f} dB, under {bar:g} dB"
        if output.quiet_snr is not None and output.quiet_snr < bar:
            yield f"quiet passages of {output.name!r} have an SNR of {output.quiet_snr:.1f} dB, under {bar:g} dB"

    def ruined_samples(self, output: OutputAccuracy) -> list[SampleAccuracy]:
        """Where no bar is stated, those that are as far under the output's own figure, and under the default's bar."""
        if output.snr is None:
            allowed = 1 - (self.min_agreement if self.min_agreement is not None else output.agreement or 0)
            bar = min(RUINED_AGREEMENT, 1 - RUINED_RATIO * allowed)
            return [sample for sample in output.worst_samples if (sample.agreement or 0) < bar]
        bar = min(DEFAULT_SNR, output.snr) - LOCAL_ALLOWANCE if self.min_local_snr is None else self.min_local_snr
        return [sample for sample in output.worst_samples if (sample.snr or 0) < bar]

    def _has_collapsed(self, output: OutputAccuracy) -> bool:
        """Among few labels, a count is one standard deviation too high by chance."""
        allowed = self.max_clear_changes * output.labels
        return output.clear_changes >= FEWEST_COLLAPSED and output.clear_changes > allowed + math.sqrt(allowed)

    def warnings(self, accuracy: Accuracy) -> Iterator[str]:
        """What the user should know even if every bar is kept."""
        for output in accuracy.outputs:
            name, agreement = repr(output.name), output.agreement
            if output.loud_sample:
                yield (
                    f"Sample {output.loud_sample} holds nearly all the signal of {name}, so its SNR says little "
                    "about the other samples. Measure again without it."
                )
            if output.snr is None or agreement is None or self.labels or self._has_collapsed(output):
                continue
            if agreement < 1 - COLLAPSED_SHARE and round((1 - agreement) * output.labels) >= FEWEST_COLLAPSED:
                yield (
                    f"The argmax of {name} agrees with fp32's only {agreement:.1%} of the time. "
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


def _highest_bar(output: OutputAccuracy) -> float:
    """The highest `min_snr` that a float output keeps."""
    bars = [output.snr or 0, *(snr + LOCAL_ALLOWANCE for snr in output.local_snrs if snr is not None)]
    if output.silence_snr is not None and output.silence_snr < SILENCE_CAP:
        bars.append(output.silence_snr - SILENCE_DEPTH)
    if output.clear_changes > COLLAPSED_SHARE * output.labels:
        bars.append(DEFAULT_SNR - 20 * math.log10(output.clear_changes / output.labels / COLLAPSED_SHARE))
    return min(bars)


def _load_metric(source: str) -> Metric:
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise DeploykitError(f"the metric {source!r} names no file. Write it as file.py:function.")
    with stage(f"running {file}"):
        function = runpy.run_path(file).get(name)
    if not callable(function):
        raise DeploykitError(f"{file} has no function {name!r}. Define `{name}(sample, results) -> float`.")
    return function
