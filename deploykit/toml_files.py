"""Read the TOML that users write by hand: recipes and target files."""

import re
import tomllib
from pathlib import Path
from typing import Any

from deploykit.errors import DeploykitError

MAX_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise DeploykitError(f"{path}: it is over {MAX_BYTES >> 20} MiB, the limit for TOML. Keep arrays in files.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as cause:
        raise DeploykitError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from cause
    except tomllib.TOMLDecodeError as cause:
        raise DeploykitError(
            f"{path}: it is not valid TOML: {cause}{_quoted_line(text, cause)}. "
            'Write `key = value` with plain spaces, text in "straight quotes", and / in paths.'
        ) from cause
    except RecursionError as cause:
        raise DeploykitError(f"{path}: it nests its values too deeply. Flatten them.") from cause


def _quoted_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Its repr shows what an editor hides, such as a no-break space that was copied from a web page."""
    if not (place := re.search(r"\(at line (\d+), column \d+\)$", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    return f", in {line[:80]!r}"
