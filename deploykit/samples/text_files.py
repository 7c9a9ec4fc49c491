"""Files of lines: texts that serve as samples, and lists of tokens or labels."""

import json
import re
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any

from deploykit.errors import DeploykitError, located
from deploykit.samples.text import well_formed

MAX_BYTES = 1 << 29
MAX_ID = (1 << 24) - 1  # float32 holds every id up to here
Tokens = list[tuple[str, int]]

# As in tokens.txt, where the line of a space shows only its id; and as in a labels.txt that counts first.
_NUMBERED = (
    re.compile(r"(?:(?P<token>.*?)[ \t]+)?(?P<id>[0-9]{1,18})[ \t]*"),
    re.compile(r"(?P<id>[0-9]{1,18})[ \t]+(?P<token>.+?)[ \t]*"),
)


def read_lines(path: Path) -> list[str]:
    """Only a line feed or a carriage return ends one, since other breaks may be tokens."""
    return read_text(path).split("\n")


def read_tokens(given: Path | list[str] | dict[Any, Any]) -> Tokens:
    """Each token with its id, from a file or from what a JSON file would hold."""
    if not isinstance(given, Path):
        return _listed(given)
    with located(given):
        try:
            is_json = given.suffix.lower() == ".json"
            return _listed(json.loads(read_text(given)) if is_json else _from_lines(read_lines(given)))
        except (ValueError, RecursionError) as cause:
            raise DeploykitError(f"it is not valid JSON ({cause}). Save it again.") from cause


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise DeploykitError(f"it is over {MAX_BYTES >> 20} MiB, the limit for a file of text. Keep a part of it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as cause:
        raise DeploykitError("it is not UTF-8 text. Save it as UTF-8.") from cause


def _from_lines(lines: list[str]) -> list[str] | dict[str, int]:
    while lines and re.fullmatch(r"|[ \t]{2,}", lines[-1]):
        lines.pop()
    if (numbered := _numbered([line for line in lines if line.strip(" \t")])) is not None:
        return numbered
    if "" in lines[1:]:
        raise DeploykitError(
            f"line {lines.index('', 1) + 1} is empty, and would shift every id after it. Remove it, or give a JSON "
            "list if a token is empty or a line break."
        )
    return [line.strip(" \t") or line for line in lines]


def _numbered(lines: list[str]) -> dict[str, int] | None:
    """The ids, if each line gives its own. "Class 1" and "Class 2" do not, as they would name one token twice."""
    for form in _NUMBERED:
        matches = [match for line in lines if (match := form.fullmatch(line))]
        ids = {match["token"] or " ": int(match["id"]) for match in matches}
        if not 1 < len(ids) == len(lines):
            continue
        if sorted(ids.values()) == list(range(len(ids))) or all(a < b for a, b in pairwise(ids.values())):
            return ids
        raise DeploykitError(
            f"each line has a number, as in {lines[0]!r}, but those are no ids in rising order. If they are counts, "
            "remove them. If they belong to the tokens, give a JSON list."
        )
    return None


def _listed(given: Any) -> Tokens:
    pairs: list[tuple[Any, Any]] = []
    if isinstance(given, list):
        pairs = [(str(token) if isinstance(token, Integral) else token, index) for index, token in enumerate(given)]
    elif isinstance(given, dict) and all(
        re.fullmatch("[0-9]{1,18}", str(k)) and isinstance(v, str) for k, v in given.items()
    ):
        pairs = [(token, int(index)) for index, token in given.items()]
    elif isinstance(given, dict):
        pairs = list(given.items())
    if not pairs:
        raise DeploykitError("it holds no tokens. Give a line for each, a list, or a map of tokens to ids.")
    for token, index in pairs:
        if not (isinstance(token, str) and isinstance(index, Integral) and 0 <= int(index) <= MAX_ID):
            raise DeploykitError(
                f"{token!r:.40} and {index!r:.40} are not a token and an id from 0 to {MAX_ID:,}. "
                "Give a list of tokens, or a map of tokens to ids."
            )
        if token != well_formed(token):
            raise DeploykitError(f"{token!r} is half of a UTF-16 pair, and no text. Remove it.")
    return [(str(token), int(index)) for token, index in pairs]
