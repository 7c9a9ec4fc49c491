"""Figures as people read them."""

import re
from collections.abc import Iterable, Sequence

from deploykit.errors import DeploykitError

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(given: str | float, option: str) -> int:
    """Bytes, from a number or from text such as "120kB", "1.5 MB" or "64KiB"."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *(|[kmg]i?)b?", str(given).strip().lower())
    if not found or (count := int(float(found[1]) * _BYTES[found[2]])) < 1:
        raise DeploykitError(f"{option} takes a size such as 120kB, 1.5MB or 64KiB, not {str(given)!r}.")
    return count


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{figure(count / scale)} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{figure(seconds / scale)} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def figure(value: float) -> str:
    """Three significant digits, with large numbers written out."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def shape_text(shape: Iterable[object]) -> str:
    """As in [1, T, 40]. A size that is not known is a question mark."""
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def decibels(snr: float | None) -> str:
    return "-" if snr is None else f"{snr:.1f} dB"


def percent(share: float | None) -> str:
    """Only a whole shows as 100%."""
    return "-" if share is None else f"{min(share, 0.999) if share < 1 else share:.1%}"
