"""Get the user's module ready to run: from net.py and a checkpoint, from TorchScript, or live from Python."""

import copy
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from deploykit.errors import DeploykitError, stage, suggestion
from deploykit.frontends.pytorch.checkpoints import is_torchscript, load_weights
from deploykit.recipe import Recipe, split_source

_OURS = (Path(torch.__file__).parent, Path(__file__).parents[2])


@dataclass(frozen=True)
class Network:
    module: nn.Module
    method: str
    notes: list[str]


@contextmanager
def opened(recipe: Recipe, live: Any = None) -> Iterator[Network]:
    """In evaluation mode and float32, on the CPU. A live module, or a method of one, is left as it was."""
    path, names = split_source(recipe.model)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # what the user's code prints is no part of --json
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        notes = []
        if live is not None:
            module, method = _borrowed(live, recipe, stack)
        elif path.suffix.lower() == ".py":
            module = _constructed(stack.enter_context(_imported(path)), path, names, recipe)
            method = ".".join(names[1:]) or "forward"
            if recipe.weights is None and next(module.parameters(), None) is not None:
                notes.append("no `weights` were given, so the parameters are as the constructor left them")
        else:
            module, method = _scripted(path), ".".join(names) or "forward"
        module = _unwrapped(module)
        if any(".quantized." in type(part).__module__ for part in module.modules()):
            raise DeploykitError("PyTorch has quantized this model. Bring the float one, and use `deploykit quantize`.")
        if not _is_float32_on_cpu(module):
            module.to("cpu", torch.float32)
        if recipe.weights:
            notes += load_weights(module, recipe.weights, recipe.weights_key)
        yield Network(module.eval(), method, notes)


def explained(error: BaseException) -> str:
    """An exception from the user's code, with the last line of theirs that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first.
    return f"{place}{type(error).__name__}: {lines[-1] if 'TorchScript' in str(error) else lines[0]}"


def is_users(file: str) -> bool:
    return not file.startswith("<frozen") and not any(map(Path(file).is_relative_to, _OURS))


def _borrowed(live: Any, recipe: Recipe, stack: ExitStack) -> tuple[nn.Module, str]:
    module, method = (live, "forward") if isinstance(live, nn.Module) else (getattr(live, "__self__", None), "")
    if not isinstance(module, nn.Module):
        raise DeploykitError(f"a {type(live).__name__} is no source. Give a path, an nn.Module or a method of one.")
    if recipe.weights or not _is_float32_on_cpu(module):
        with stage("copying the module"):
            module = copy.deepcopy(module)
    for part in module.modules():
        stack.callback(setattr, part, "training", part.training)
    return module, method or live.__name__


@contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    """The file may import its neighbours. They are forgotten afterwards, since another model's may have their names."""
    if not path.is_file():
        raise DeploykitError(f"{path} does not exist. Paths are relative to the recipe.")
    folder, before = path.resolve().parent, set(sys.modules)
    spec = importlib.util.spec_from_file_location("_deploykit_net", path, submodule_search_locations=[str(folder)])
    assert spec and spec.loader
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with patch.object(sys, "path", [str(folder), *sys.path]), patch.object(sys, "dont_write_bytecode", True):
            try:
                with patch.object(sys, "argv", [str(path)]):
                    spec.loader.exec_module(code)
            except (Exception, SystemExit) as cause:
                raise DeploykitError(
                    f"{path} failed on import: {explained(cause)}. It must run here, with training code under "
                    '`if __name__ == "__main__":`.'
                ) from cause
            yield code
    finally:
        neighbours = {spec.name, *(neighbour.stem for neighbour in folder.iterdir())} - before
        for name in [name for name in sys.modules if name.partition(".")[0] in neighbours]:
            del sys.modules[name]


def _constructed(code: ModuleType, path: Path, names: list[str], recipe: Recipe) -> nn.Module:
    """The name is a class, a function that makes a module, or a module."""
    if not names or not hasattr(code, names[0]):
        classes = [name for name, x in vars(code).items() if isinstance(x, type) and issubclass(x, nn.Module)]
        cause = f"has no {names[0]!r}" if names else f"needs a class, as in {path.name}:Net"
        advice = suggestion(names[0] if names else "", classes) if classes else "It defines no nn.Module."
        raise DeploykitError(f"{path} {cause}. {advice}")
    module = getattr(code, names[0])
    try:
        if not isinstance(module, nn.Module):
            module = module(**recipe.args) if isinstance(recipe.args, dict) else module(*recipe.args)
    except Exception as cause:
        raise DeploykitError(
            f"{path}: cannot make a {names[0]}: {explained(cause)}. Give its arguments as `args`, or with --arg."
        ) from cause
    if not isinstance(module, nn.Module):
        raise DeploykitError(f"{path}: {names[0]} gives a {type(module).__name__}. Name an nn.Module's class.")
    return module


def _scripted(path: Path) -> nn.Module:
    if not path.is_file():
        raise DeploykitError(f"{path} does not exist. Paths are relative to the recipe.")
    if not is_torchscript(path):
        raise DeploykitError(
            f"{path} is no whole TorchScript file, so it needs the code of its model. "
            f"Use: deploykit export net.py:Class --weights {path.name}"
        )
    with stage(f"reading {path}"):
        return torch.jit.load(path, map_location="cpu")


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _is_float32_on_cpu(module: nn.Module) -> bool:
    tensors = [*module.parameters(), *module.buffers()]
    return all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in tensors)
