import warnings
from collections.abc import Callable
from operator import attrgetter

import torch

from benchmarks.engines.runner import Loaded, Runner, carrying_state
from benchmarks.workloads import Workload
from deploykit.frontends.pytorch import Network, opened
from deploykit.samples import Arrays


def source_network(workload: Workload) -> Network:
    recipe = workload.recipe
    if recipe.model.endswith(".onnx"):
        raise ValueError("the model has no PyTorch source")
    if recipe.decode or recipe.stream or recipe.loop:
        raise ValueError("the recipe adds a loop or a stream that the source lacks")
    with opened(recipe) as network:
        return network


def eager(workload: Workload, precision: str, onednn: bool = True) -> Loaded:
    network = source_network(workload)
    module = network.module
    if precision == "int8":
        with warnings.catch_warnings(action="ignore"):  # deprecated
            module = torch.ao.quantization.quantize_dynamic(module)
    constants = tuple(map(torch.tensor, workload.expected.example.values()))
    methods = attrgetter(network.method)(module), lambda *_: constants
    return Loaded(*(_runner(method, workload, onednn) for method in methods))


def eager_without_onednn(workload: Workload, precision: str) -> Loaded:
    """oneDNN repacks the weights on every call, which a short call does not repay."""
    return eager(workload, precision, onednn=False)


def _runner(method: Callable, workload: Workload, onednn: bool) -> Runner:
    names = list(workload.example)

    def call(feeds: Arrays) -> list:
        results = method(*[torch.from_numpy(feeds[name]) for name in names])
        return [tensor.numpy() for tensor in (results if isinstance(results, tuple) else [results])]

    run = carrying_state(call, workload)

    @torch.inference_mode()
    def run_with_settings(calls: list[Arrays]) -> list:
        torch.backends.mkldnn.enabled = onednn
        return run(calls)

    return run_with_settings
