from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.workloads import Workload
from deploykit.samples import Arrays

# Takes the inputs of one sample's calls. Each result is fresh arrays, by name or in the order of the graph's outputs.
Runner = Callable[[list[Arrays]], list]


def carrying_state(call: Callable[[Arrays], Sequence[np.ndarray]], workload: Workload) -> Runner:
    """What an app does around an engine that keeps no state."""
    first = workload.first_state
    sources = [(name, workload.outputs.index(output)) for name, output in workload.metadata.state.items()]

    def run(calls: list[Arrays]) -> list:
        state, results = first.copy(), []
        for feeds in calls:
            results.append(result := call(feeds | state))
            for name, index in sources:
                state[name] = result[index]
        return results

    return run
