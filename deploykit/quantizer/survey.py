"""Share the model's noise out among its weights, in a number of trials that does not grow with the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from deploykit.support import progress

T = TypeVar("T")


def survey(
    local_errors: Mapping[T, float], measure: Callable[[Sequence[T]], np.ndarray], most_trials: int
) -> dict[T, np.ndarray]:
    """The noise that each weight causes. `measure` gives that of some weights together, and runs the whole model.

    If the trials suffice, each weight is measured alone. Otherwise they are measured in groups, and the noisiest
    group is halved again and again, which singles out the few weights that matter. Within a group, the noise is
    shared in proportion to the local errors.
    """
    ranked = sorted(local_errors, key=local_errors.__getitem__, reverse=True)
    count = len(ranked) if len(ranked) <= most_trials else most_trials // 4
    waiting = [tuple(ranked[i * len(ranked) // count : (i + 1) * len(ranked) // count]) for i in range(count)]
    measured: dict[tuple[T, ...], np.ndarray] = {}
    splits = 0 if count == len(ranked) else (most_trials - count) // 2
    for _ in progress.track(range(count + 2 * splits), "Measuring the layers"):
        if not waiting:
            noisiest = max((group for group in measured if len(group) > 1), key=lambda group: measured[group].max())
            del measured[noisiest]
            waiting = [noisiest[: len(noisiest) // 2], noisiest[len(noisiest) // 2 :]]
        group = waiting.pop()
        measured[group] = measure(group)

    noise: dict[T, np.ndarray] = {}
    for group, together in measured.items():
        total = sum(local_errors[weight] for weight in group)
        noise |= {weight: together * local_errors[weight] / total for weight in group}
    return noise
