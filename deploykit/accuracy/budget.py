"""How much accuracy a model may lose."""

import math
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from deploykit.accuracy.comparison import Accuracy, Comparison, Metric
from deploykit.errors import DeploykitError, stage

DEFAULT_SNR, DEFAULT_AGREEMENT = 25.0, 0.98
FLOAT_SNR, FLOAT_AGREEMENT = 60.0, 0.995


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
        return cls(**quantization.get("budget", {}))

    def record(self) -> dict[str, Any]:
        """What belongs under "budget" in `Metadata.quantization`."""
        metric = getattr(self.metric, "__name__", "a function") if callable(self.metric) else self.metric
        return vars(self) | {"metric": metric}

    def comparison(self, sequences: bool = False) -> Comparison:
        """An empty comparison that measures all that this budget needs."""
        return Comparison(sequences, _load_metric(self.metric) if isinstance(self.metric, str) else self.metric)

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
            if (snr is None or by_argmax) and agreement is not None and agreement < (self.min_agreement or 0):
                missed.append(f"{name} has {agreement:.2%} agreement, under {self.min_agreement:.2%}")
        before, after = accuracy.reference_metric, accuracy.metric
        if self.max_drop is not None and before is not None and after is not None and before - after > self.max_drop:
            missed.append(f"the metric falls from {before:.4g} to {after:.4g}, by more than {self.max_drop:g}")
        return missed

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


def _load_metric(source: str) -> Metric:
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise DeploykitError(f"the metric {source!r} names no file. Write it as file.py:function.")
    with stage(f"running {file}"):
        function = runpy.run_path(file).get(name)
    if not callable(function):
        raise DeploykitError(f"{file} has no function {name!r}. Define `{name}(sample, results) -> float`.")
    return function
