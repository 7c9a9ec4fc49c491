from pathlib import Path

import pytest

LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("target", "path", "linked"),
    [
        ("host", "NOTICES.txt", ["lib/libtagger.so", "bin/tagger-run"]),
        ("wasm32", "js/NOTICES.txt", ["js/tagger.wasm"]),
        ("windows-x86-64", "NOTICES.txt", []),
    ],
)
def test_an_artifact_has_the_notices_of_what_was_linked_into_it(tagger_for, target, path, linked):
    text = (tagger_for(target) / path).read_text(encoding="utf-8")
    assert LICENCE in text
    assert [line.split()[0] for line in text.splitlines() if "may also hold" in line] == linked
    assert ("Copyright (c) Zig contributors" in text) == ("Rich Felker" in text) == bool(linked)
