from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch

from deploykit.decoding.noise import gumbel, key_of
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder, new_model
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from tests.decoding.toys import CLASSES, END, LONGEST, START, WIDTH, Language, assert_decoded, composed, seeded, traced

MODULE = seeded(Language, gain=2.0)
INPUTS = {"tokens": (torch.int64, ["B", "T"]), "h": (torch.float32, [1, "B", WIDTH])}
KEYS = {"kind": "sample", "token": "tokens", "logits": "logits", "state": {"h": "hn"}, "max_length": LONGEST}


@cache
def generator(method="forward", **changes):
    return composed(traced(MODULE, method, INPUTS, ["logits", "hn"]), **KEYS | changes)


def feeds(prompt, temperature=1.0, seed=0):
    return {"prompt": np.array(prompt, np.int64), "temperature": np.float32(temperature), "seed": np.int64(seed)}


def likeliest(tokens, end):
    made = []
    while len(made) < LONGEST and (token := int(MODULE.next_logits(tokens + made).argmax())) != end:
        made.append(token)
    return made


def chi_squared_deviations(counts, expected):
    """How many standard deviations Pearson's statistic lies from its mean."""
    freedom = counts.size - 1
    return (((counts - expected) ** 2 / expected).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.parametrize(("start", "end"), [(None, None), (START, None), (START, END), (2, 2), (START, 4)])
@pytest.mark.parametrize(("temperature", "top_k"), [(0, None), (-1, 3), (5, 1)])
def test_without_chance_it_continues_the_prompt_greedily(start, end, temperature, top_k):
    model = generator(start=start, end=end, top_k=top_k)
    assert Metadata.of(model).may_be_empty == ([] if start is None else ["prompt_length"])
    reference, first = Reference(model), [] if start is None else [start]
    for length in range(start is None, 5):
        prompts = np.random.default_rng(length).integers(0, CLASSES, (4, length))
        expected = [likeliest(first + prompt, end) for prompt in prompts.tolist()]
        assert_decoded(reference.run(feeds(prompts, temperature)), expected, LONGEST, end)


@pytest.mark.parametrize(
    ("method", "temperature", "top_k", "seeds"),
    [
        ("forward", 1.0, None, 1),
        ("forward", 2.0, 3, 1),
        pytest.param("forward", 1.5, 100, 6000, marks=pytest.mark.slow),
        ("probabilities", 0.8, None, 1),
    ],
)
def test_pairs_of_tokens_have_the_model_s_distribution(method, temperature, top_k, seeds):
    def distribution(tokens):
        logits = MODULE.next_logits(tokens) / temperature
        logits[logits.argsort(descending=True)[top_k or CLASSES :]] = -np.inf
        return logits.softmax(0).numpy()

    draws, prompt = 6000, [3, 5]
    chances = distribution(prompt)[:, None] * [distribution([*prompt, token]) for token in range(CLASSES)]
    reference, counts = Reference(generator(method, max_length=2, top_k=top_k)), np.zeros_like(chances)
    for seed in range(seeds):
        np.add.at(counts, tuple(reference.run(feeds([prompt] * (draws // seeds), temperature, seed))["tokens"].T), 1)
    assert not counts[chances == 0].any()
    common = chances * draws > 5
    assert chi_squared_deviations(counts[common], chances[common] * draws) < 4


def test_a_seed_decides_the_text_and_a_text_can_be_continued():
    reference = Reference(generator(start=START, end=None, top_k=None))

    def text(prompt, seed):
        return reference.run(feeds([prompt], 3.0, seed))["tokens"][0].tolist()

    seeds = [0, 1, -1, 2**31, 2**32, 2**63 - 1, -(2**62)]
    assert len({tuple(text([], seed)) for seed in seeds}) == len(seeds)
    whole = text([], 5)
    assert text(whole[:4], 5)[:-4] == whole[4:]


@pytest.mark.parametrize("axis", range(3), ids=["seeds", "steps", "counters"])
def test_noise_is_uniform_and_independent_of_its_neighbours(axis):
    model = new_model("noise")
    b = Builder(model.graph)
    seed, step, counter = (b.input(name, np.int64, ["N"]) for name in ("seed", "step", "counter"))
    b.finish(gumbel(b, b.Add(key_of(b, seed), step), counter)).outputs[0].dtype = ir.DataType.FLOAT
    count = 2**17
    given = {name: np.arange(count) * (at == axis) for at, name in enumerate(("seed", "step", "counter"))}
    (noise,) = Reference(model).run(given).values()
    bins = (np.exp(-np.exp(-np.float64(noise))) * 16).astype(int).clip(max=15)
    for lag in (1, 2, 256, 2**15):
        pairs = bins.reshape(-1, 2, lag).transpose(1, 0, 2).reshape(2, -1)
        assert abs(chi_squared_deviations(np.bincount(pairs[0] * 16 + pairs[1]), count / 512)) < 4


def test_an_input_of_the_same_name_is_refused():
    model = traced(MODULE, "biased", INPUTS | {"temperature": (torch.float32, [1])}, ["logits", "hn"])
    with pytest.raises(DeploykitError, match="adds an input named 'temperature'"):
        composed(model, **KEYS)


def test_the_step_s_other_inputs_stay_inputs():
    model = traced(MODULE, "biased", INPUTS | {"divisor": (torch.float32, [1])}, ["logits", "hn"])
    given = feeds([[2, 3]] * 8, seed=4)
    divided = Reference(composed(model, **KEYS)).run(given | {"divisor": np.float32([4])})
    assert (
        divided["tokens"].tolist()
        == Reference(generator()).run(given | {"temperature": np.float32(4)})["tokens"].tolist()
    )
