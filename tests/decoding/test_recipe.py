import re
import tomllib
from pathlib import Path

import pytest
from pydantic import ValidationError

from deploykit.recipe.decoding import Decode

MANUAL = Path(__file__).parents[2] / "docs" / "decoding.md"
GREEDY, BEAM, *OTHERS = map(tomllib.loads, re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL))


def test_the_manual_shows_a_valid_table_of_each_kind():
    tables = [GREEDY["decode"], GREEDY["decode"] | BEAM, *(recipe["decode"] for recipe in OTHERS)]
    kinds = dict.fromkeys(Decode(**table).kind for table in tables)
    assert list(kinds) == ["greedy", "beam", "ctc", "transducer", "crf", "sample", "forecast"]


def test_the_kinds_letter_case_is_ignored():
    assert Decode(**GREEDY["decode"] | BEAM | {"kind": "Beam"}) == Decode(**GREEDY["decode"] | BEAM)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beams": 4}, 'beams has no meaning for kind = "greedy". Remove it, or set kind = "beam"'),
        ({"kind": "sample"}, "feed has no meaning"),
        ({"end": None, "feed": {}}, "also needs end, feed"),
        ({"max_length": 0}, "greater than or equal to 1"),
        ({"max_length": 10**9}, "less than or equal to 100000"),
        ({"start": -1}, "greater than or equal to 0"),
        ({"kind": "beam", "length_penalty": float("nan")}, "length_penalty"),
    ],
)
def test_a_bad_table_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        Decode(**GREEDY["decode"] | changes)
