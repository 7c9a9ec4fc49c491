"""What a dynamic dimension's name says about its axis."""

import re

_BATCH = re.compile(r"b|bs|.*batch.*", re.IGNORECASE)


def is_batch(size: int | str) -> bool:
    """The one rule for which axis counts independent rows, and not frames."""
    return bool(_BATCH.fullmatch(str(size)))
