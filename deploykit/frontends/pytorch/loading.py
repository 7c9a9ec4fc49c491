"""Get the user's module ready to run: from net.py and a checkpoint, from TorchScript, or live from Python."""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from deploykit.errors import DeploykitError, stage, suggestion
from deploykit.frontends.pytorch.arguments import called
from deploykit.frontends.pytorch.checkpoints import (
    QUANTIZED,
    is_quantized,
    is_torchscript,
    load_weights,
    read_torchscript,
)
from deploykit.frontends.pytorch.importing import imported_file, imported_module
from deploykit.frontends.pytorch.user_code import explained
from deploykit.quiet import muted
from deploykit.recipe import Recipe, names_a_module, split_source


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
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())  # the user's file may set it on import
        notes = []
        if live is not None:
            module, method = _borrowed(live, recipe, stack)
        elif path.suffix.lower() == ".py" or names_a_module(recipe.model):
            module, method = _constructed(_imported(recipe, stack), path, names, recipe)
            if recipe.weights is None and next(module.parameters(), None) is not None:
                notes.append("no `weights` were given, so the parameters are as the constructor left them")
        else:
            module, method = _saved(path), ".".join(names) or "forward"
        module = unwrapped(module)
        if is_quantized(module):
            raise DeploykitError(QUANTIZED)
        if not _is_float32_on_cpu(module):
            module.to("cpu", torch.float32)
        if recipe.weights:
            notes += load_weights(module, recipe.weights, recipe.weights_key)
        yield Network(module.eval(), method, notes)


def _borrowed(live: Any, recipe: Recipe, stack: ExitStack) -> tuple[nn.Module, str]:
    live = _program_module(live) if isinstance(live, torch.export.ExportedProgram) else live
    module, method = (live, "forward") if isinstance(live, nn.Module) else (getattr(live, "__self__", None), "")
    if not isinstance(module, nn.Module):
        raise DeploykitError(f"a {type(live).__name__} is no source. Give a path, an nn.Module or a method of one.")
    if recipe.weights or not _is_float32_on_cpu(module):
        with stage("copying the module"):
            module = copy.deepcopy(module)
    for part in module.modules():
        stack.callback(setattr, part, "training", part.training)
    return module, method or live.__name__


def _imported(recipe: Recipe, stack: ExitStack) -> ModuleType:
    path, _ = split_source(recipe.model)
    by_name = names_a_module(recipe.model)
    if not by_name and not path.is_file():
        raise DeploykitError(f"{path} does not exist. Paths are relative to the recipe.")
    try:
        return stack.enter_context(
            imported_module(str(path), recipe.folder) if by_name else imported_file(path, recipe.folder)
        )
    except (Exception, SystemExit) as cause:
        advice = 'It must run here, with training code under `if __name__ == "__main__":`.'
        if isinstance(cause, ModuleNotFoundError):
            advice = f"Install what provides {cause.name}, or put the folder that holds it on PYTHONPATH."
        raise DeploykitError(f"{path} failed on import: {explained(cause)}. {advice}") from cause


def _constructed(code: ModuleType, path: Path, names: list[str], recipe: Recipe) -> tuple[nn.Module, str]:
    """The module and its method. The first names lead to a class, a function that makes a module, or a module."""
    if not names or not hasattr(code, names[0]):
        classes = [name for name, x in vars(code).items() if isinstance(x, type) and issubclass(x, nn.Module)]
        cause = f"has no {names[0]!r}" if names else f"needs a class, as in {path.name}:Net"
        advice = suggestion(names[0] if names else "", classes) if classes else "It defines no nn.Module."
        raise DeploykitError(f"{path} {cause}. {advice}")
    maker = getattr(code, names[0])
    count = 2 if names[1:] and _is_factory_method(maker, names[1]) else 1
    name, made = ".".join(names[:count]), getattr(maker, names[1]) if count == 2 else maker
    try:
        if not isinstance(made, nn.Module):
            made = called(made, recipe.args)
    except Exception as cause:
        raise DeploykitError(
            f"{path}: cannot make a {name}: {explained(cause)}. Give its arguments as `args`, or with --arg."
        ) from cause
    # A factory may return its model together with a config, a vocabulary or an optimizer.
    modules = [x for x in (made if isinstance(made, tuple) else [made]) if isinstance(x, nn.Module)]
    if len(modules) != 1:
        raise DeploykitError(
            f"{path}: {name} gives a {type(made).__name__}. Name an nn.Module's class, or a function that returns one."
        )
    return modules[0], ".".join(names[count:]) or "forward"


def _is_factory_method(owner: Any, name: str) -> bool:
    member = inspect.getattr_static(owner, name, None)
    return isinstance(owner, type) and isinstance(member, classmethod | staticmethod)


def _saved(path: Path) -> nn.Module:
    if not path.is_file():
        raise DeploykitError(f"{path} does not exist. Paths are relative to the recipe.")
    if path.suffix.lower() == ".pt2":
        with stage(f"reading {path}, which torch.export.save should have written"), muted(), path.open("rb") as file:
            return _program_module(torch.export.load(file))
    if not is_torchscript(path):
        raise DeploykitError(
            f"{path} is no whole TorchScript file, so it needs the code of its model. "
            f"Use: deploykit export net.py:Class --weights {path.name}"
        )
    return read_torchscript(path)


def _program_module(program: Any) -> nn.Module:
    module = program.module()
    for refusing in ("train", "eval"):  # a program's mode is fixed, and these only say so
        vars(module).pop(refusing, None)
    return module


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def _is_float32_on_cpu(module: nn.Module) -> bool:
    tensors = [*module.parameters(), *module.buffers()]
    return all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in tensors)
