import time
from collections.abc import Callable, Sequence

ROUNDS = 8
TURN_SECONDS = 0.015


def best_times(jobs: Sequence[Callable[[], object]], rounds: int = ROUNDS) -> list[float]:
    """Each job's least time, in seconds. Jobs take turns, so that a noisy moment hits them all alike."""
    best = [float("inf")] * len(jobs)
    for _ in range(rounds):
        for index, job in enumerate(jobs):
            runs, stop = 0, time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < stop or runs < 2:  # a turn's first run refills the caches
                job()
                best[index], runs = min(best[index], time.perf_counter() - start), runs + 1
    return best
