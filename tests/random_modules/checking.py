"""Hold a random module's export to eager PyTorch, over a long stream or at many lengths."""

import importlib.util
import sys

import numpy as np
import torch

import deploykit
from deploykit.frontends import pytorch
from deploykit.frontends.interface import declare_state
from deploykit.graph.reference import Reference
from deploykit.recipe import Recipe
from tests.random_modules.generator import Writer

LENGTHS = (1, 2, 3, 5, 13, 14, 40, 130)


class Wrong(AssertionError):
    pass


def check(seed, folder, compiles=True, small=False):
    """Raises `Wrong`, or DeploykitError if it is refused. Without `compiles`, the capture runs in ONNX Runtime."""
    writer, path = Writer(seed, small), folder / f"random_{seed}.py"
    path.write_text(writer.source())
    shape = {"x": [1, 4] if writer.form == "stream" else [1, "T", 4]}
    run = (_library if compiles else capture)(_made(path), shape, folder)
    frames = _frames(np.random.default_rng(seed))
    if writer.form == "stream":
        streams = [list(frames[0, :, None])]
    elif writer.form == "sequence":
        streams = [[frames[:, start : start + length]] for length in LENGTHS for start in (0, 57)]
    else:
        streams = [np.split(frames[:, : sum(LENGTHS)], np.cumsum(LENGTHS)[:-1], 1)]
    for calls in streams:
        try:
            results = run([{"x": np.ascontiguousarray(x)} for x in calls])
        except deploykit.DeploykitError as error:
            raise Wrong(f"a call fails: {error}") from error
        eager, precise = _made(path), _made(path, torch.float64)
        for index, (x, got) in enumerate(zip(calls, results, strict=True)):
            wanted, exact = _called(eager, x, torch.float32), _called(precise, x, torch.float64)
            if not _are_close(wanted, exact, 1e-4):  # a near tie, or a blow-up: from here on rounding decides
                break
            if not _are_close(got["output"], wanted, 2e-3):
                raise Wrong(f"call {index}, {list(x.shape)}: {got['output'][..., -1, :]}, not {wanted[..., -1, :]}")


def _frames(random):
    """Stretches of ordinary sound, silence and overload."""
    levels = np.repeat(random.choice([1, 1, 0, 0.01, 6], 40), random.choice([1, 2, 7, 30], 40))
    return np.float32(random.normal(size=(1, 240, 4)) * np.resize(levels, 240)[:, None])


def _made(path, dtype=torch.float32):
    """From a module of its own, so that it shares no class and no global."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = code = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(code)
    torch.manual_seed(0)
    weights = code.Net().state_dict()
    torch.set_default_dtype(dtype)
    net = code.Net().eval()
    torch.set_default_dtype(torch.float32)
    net.load_state_dict(weights)
    return net


def _called(net, x, dtype):
    torch.set_default_dtype(dtype)
    try:
        with torch.no_grad():
            return net(torch.tensor(x, dtype=dtype)).numpy().copy()
    finally:
        torch.set_default_dtype(torch.float32)


def _are_close(a, b, tolerance):
    return a.shape == b.shape and bool((np.abs(a - b) <= tolerance * (0.1 + np.abs(b).max(-1, keepdims=True))).all())


def capture(net, shape, folder=None):
    recipe = Recipe(model="live", shape=shape)
    with pytorch.opened(recipe, net) as network:
        source = pytorch.pytorch_source(network, recipe)
    declare_state(source.model, source.recipe, source.weight)
    return Reference(source.model).run_stream


def _library(net, shape, folder):
    exported = deploykit.export(net, folder / "model.onnx", shape=shape, limit={"T": 130} if "T" in shape["x"] else {})
    model = deploykit.load(deploykit.compile(exported.path, folder / "artifact").artifact)
    return lambda calls: list(map(model.stream().step if exported.state else model.run, calls))
