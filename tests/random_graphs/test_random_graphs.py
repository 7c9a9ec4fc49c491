"""A few random networks on each instruction set. `python -m tests.random_graphs` checks thousands."""

from dataclasses import replace

import pytest

from tests.compiler import running
from tests.compiler.running import INSTRUCTION_SETS
from tests.random_graphs.checking import MODES, check


@pytest.mark.slow
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_random_networks_match_onnx_runtime(isa):
    count = len(MODES)
    first = count * list(INSTRUCTION_SETS).index(isa)
    assert check(range(first, first + count), INSTRUCTION_SETS[isa]) == []


@pytest.mark.parametrize("seed", [323, 1884], ids=["a stream in int4", "a projection inside the two-step sweep"])
@pytest.mark.slow
def test_networks_that_need_rare_paths(seed):
    assert check([seed]) == []


def test_the_check_passes_a_sound_library_and_reports_one_with_other_weights(monkeypatch):
    assert check([0]) == []
    compiled = running.compiled

    def damaged(*arguments, **keywords):
        made = compiled(*arguments, **keywords)
        return replace(made, weights=bytes(len(made.weights) // 2) + made.weights[len(made.weights) // 2 :])

    monkeypatch.setattr(running, "compiled", damaged)
    (problem,) = check([0])
    assert "seed 0" in problem and "is off by" in problem
