"""`--max-time`: how long a call may take, or what share of real time a model for sound may."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from deploykit.errors import DeploykitError
from deploykit.harness.verdicts import Verdict
from deploykit.support.units import duration, figure

_PREFIXES = {"": 1, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6, "n": 1e-9, "nano": 1e-9}
_NUMBER = r"(?P<number>(\d{1,9}(\.\d*)?|\.\d+)(e[-+]?\d\d?)?)\s*"
_TIME = rf"(?P<prefix>{'|'.join(_PREFIXES)})s(ec(ond)?s?)?( a call| per call)?"
_SHARE = r"(?P<share>%)( of real[ -]?time)?"


@dataclass(frozen=True)
class TimeCheck:
    verdict: Verdict
    budget: str
    finding: str  # what it took, and where that figure comes from


@dataclass(frozen=True)
class TimeBudget:
    most: float  # seconds for a call, or a share of real time
    of_real_time: bool

    @classmethod
    def stated(cls, given: str | float | timedelta) -> Self:
        """From seconds, or from text such as "8ms" or "50%"."""
        text = str(given.total_seconds() if isinstance(given, timedelta) else given).strip().casefold()
        found = re.fullmatch(f"{_NUMBER}({_TIME}|{_SHARE})?", text)
        if not found or not float(found["number"]):
            raise DeploykitError(
                f"--max-time takes a time such as 8ms or 250us, or a share of real time such as 50%, not {given!r}."
            )
        unit = 0.01 if found["share"] else _PREFIXES[found["prefix"] or ""]
        return cls(float(found["number"]) * unit, bool(found["share"]))

    def check_model(self, sample_rate: int | None) -> None:
        if self.of_real_time and not sample_rate:
            raise DeploykitError(
                "--max-time as a share of real time needs a model that takes a waveform. "
                "Add `sample_rate` to its recipe, or give the time for one call, such as 8ms."
            )

    def judged(self, seconds: float, real_time: float | None, source: str, idle_threads: int = 0) -> TimeCheck:
        """`idle_threads` are those of the library that had no part in these figures."""
        taken = (real_time or 0) if self.of_real_time else seconds
        finding = f"it takes {self._spelled(taken)} {source}"
        if taken <= self.most:
            return TimeCheck("PASS", str(self), finding)
        if taken / (1 + idle_threads) <= self.most:
            return self.unchecked(f"{finding}, with one of its {1 + idle_threads} threads. Measure it with --device")
        return TimeCheck("FAIL", str(self), f"{finding}, and --max-time allows {self}")

    def unchecked(self, cause: str) -> TimeCheck:
        return TimeCheck("UNCHECKED", str(self), f"--max-time was not checked: {cause}")

    def __str__(self) -> str:
        return self._spelled(self.most)

    def _spelled(self, amount: float) -> str:
        return f"{figure(100 * amount)}% of real time" if self.of_real_time else f"{duration(amount)} a call"
