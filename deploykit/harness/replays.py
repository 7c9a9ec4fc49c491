"""The few inputs that travel with an artifact, and a graph's results for them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.accuracy import Comparison
from deploykit.errors import DeploykitError
from deploykit.graph.made_up import Style, random_samples
from deploykit.graph.metadata import Metadata
from deploykit.graph.reference import Reference
from deploykit.samples import Arrays, Interface, Sample, Samples

# Every compile pays for these. Small samples are many, so that one changed sequence is not a large share.
MAX_SAMPLES, ENOUGH_BYTES = 64, 1 << 20
MAX_CALLS, MAX_FRAMES = 256, 16_384
# A strided front end takes no short input, and a table of positions no long one.
RANDOM_LENGTHS = (32, 512, 4096, 8, 1)
_SAMPLES_FOR_A_LEVEL = 8
_TUNES, _ENOUGH_TUNES, _NOTES_OF_A_TUNE = 48, 2, 8
_SHAKE = 0.05  # of each value of a tune: far more than rounding does


class Replay(NamedTuple):
    sample: Sample
    calls: list[Arrays]
    results: list[Arrays]


def real_replays(samples: Samples, reference: Reference) -> list[Replay]:
    replays, interface, size = [], samples.interface, 0
    for whole in samples.spread(MAX_SAMPLES):
        sample = _shortened(whole, interface)
        calls = list(interface.calls(sample.arrays))
        replays.append(Replay(sample, calls, results := reference.run_stream(calls)))
        size += sum(array.nbytes for arrays in calls + results for array in arrays.values())
        if size > ENOUGH_BYTES:
            break
    return replays


def made_up_replays(model: ir.Model, reference: Reference, interface: Interface, like: Samples | None) -> list[Replay]:
    """Noise of the first kind for which the model gives numbers, at about the level of `like`."""
    levels = dict(_levels(like)) if like else {}
    is_decoder = bool(Metadata.of(model).decode)
    count = 8 if is_decoder else 4  # each gives just one sequence, which rounding may change
    with_nans, errors = list[Replay](), []
    for length, style in product(RANDOM_LENGTHS, (Style.FULL, Style.TAME)):
        try:
            samples = random_samples(model, count, length, interface=interface, style=style, levels=levels)
            replays = real_replays(samples, reference)
        except DeploykitError as error:
            errors.append(error)
            continue
        if not any(np.isnan(x).any() for replay in replays for call in replay.results for x in call.values()):
            return [*_with_tokens(replays, reference, interface), *replays] if is_decoder else replays
        with_nans = with_nans or replays
        if style is Style.TAME:
            break
    if not with_nans:
        raise errors[0]
    return with_nans


def as_quantized(replays: list[Replay], model: ir.Model, interface: Interface) -> tuple[list[Replay], float]:
    """The quantized graph's own results, and their SNR against those given.

    Its weights were not rounded for made-up inputs. What the rounding does there shows what that of the library's
    activations may do, so the samples in which it changes an integer are left out, unless that is all of them.
    """
    reference, comparison = Reference(model), Comparison()
    own, steady = [], []
    for replay in replays:
        own.append(replay._replace(results=reference.run_stream(replay.calls)))
        comparison.add(interface.join(replay.results), interface.join(own[-1].results))
        if _same_integers(replay.results, own[-1].results):
            steady.append(own[-1])
    snr = comparison.result().snr
    return steady or own, math.inf if snr is None else snr


def _with_tokens(noise: list[Replay], reference: Reference, interface: Interface) -> Iterator[Replay]:
    """A trained recognizer may hear nothing in noise, and so would a broken one. Loud tunes may draw a clear token."""

    def has_tokens(results: list[Arrays]) -> bool:
        return any(call["length"].any() if "length" in call else True for call in results)

    def replayed(arrays: Arrays) -> Replay:
        calls = list(interface.calls(arrays))
        return Replay(Sample(f"{len(noise) + found:03}", "", arrays, {}), calls, reference.run_stream(calls))

    random, found, like = np.random.default_rng(0), 0, noise[0].sample.arrays
    floats = [name for name, x in like.items() if x.dtype.kind == "f" and x.size > _NOTES_OF_A_TUNE]
    if not floats or any(has_tokens(replay.results) for replay in noise):
        return
    for _ in range(_TUNES):
        tunes = {name: _tune(like[name], random) for name in floats}
        with suppress(DeploykitError):
            replay = replayed(like | tunes)
            shaken = (replayed(like | {name: _shaken(x, random) for name, x in tunes.items()}) for _ in range(3))
            if has_tokens(replay.results) and all(_same_integers(replay.results, each.results) for each in shaken):
                yield replay
                found += 1
        if found == _ENOUGH_TUNES:
            return


def _tune(noise: np.ndarray, random: np.random.Generator) -> np.ndarray:
    def notes(values: np.ndarray) -> np.ndarray:
        return values[np.arange(noise.size) * _NOTES_OF_A_TUNE // noise.size].reshape(noise.shape)

    pitch, level = notes(random.uniform(0.02, 1, _NOTES_OF_A_TUNE)), notes(random.choice([0, 4, 16], _NOTES_OF_A_TUNE))
    return (noise + noise.std() * level * np.sin(pitch.cumsum()).reshape(noise.shape)).astype(noise.dtype)


def _shaken(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return (x * random.normal(1, _SHAKE, x.shape)).astype(x.dtype)


def _same_integers(ours: list[Arrays], theirs: list[Arrays]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(x.dtype.kind == "f" or np.array_equal(x, b[name]) for a, b in pairs for name, x in a.items())


def _levels(samples: Samples) -> Iterator[tuple[str, tuple[float, float]]]:
    """Each float input's mean and spread, so coarse that they tell nothing of any sample."""
    few = [sample.arrays for sample in samples.spread(_SAMPLES_FOR_A_LEVEL)]
    for name in (tensor.name for tensor in samples.interface.inputs if tensor.dtype.startswith("float")):
        values = np.concatenate([arrays[name].ravel()[:MAX_FRAMES] for arrays in few], dtype=np.float64)
        values = values[np.isfinite(values)]
        if values.size and values.std() > 0:
            spread = 2.0 ** round(math.log2(values.std()))
            yield name, (spread * round(values.mean() / spread), spread)


def _shortened(sample: Sample, interface: Interface) -> Sample:
    """The start of a long stream. Its labels would no longer fit it."""
    if interface.stacks_calls:
        arrays = {name: array[:MAX_CALLS] for name, array in sample.arrays.items()}
    else:
        arrays = interface.frames(sample.arrays, 0, MAX_FRAMES)
    if all(array.shape == sample.arrays[name].shape for name, array in arrays.items()):
        return sample
    return Sample(sample.name, sample.place, {name: array.copy() for name, array in arrays.items()}, {})
