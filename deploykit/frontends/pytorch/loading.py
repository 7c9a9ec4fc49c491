"""Get the user's module ready to run: from net.py and a checkpoint, from TorchScript, or live from Python."""

import inspect
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from deploykit.errors import DeploykitError, stage, suggestion
from deploykit.frontends.pytorch.arguments import called
from deploykit.frontends.pytorch.checkpoints.constructors import names_given
from deploykit.frontends.pytorch.checkpoints.files import (
    QUANTIZED,
    Checkpoint,
    is_quantized,
    is_torchscript,
    read_torchscript,
)
from deploykit.frontends.pytorch.checkpoints.restoring import restore
from deploykit.frontends.pytorch.checkpoints.reviving import Change, blank
from deploykit.frontends.pytorch.checkpoints.settings import check_defaults, saved_arguments, without_dropout_layers
from deploykit.frontends.pytorch.checkpoints.untrained import (
    attributes_reached,
    random_attributes,
    random_parameters,
    unsaved_tensors,
)
from deploykit.frontends.pytorch.devices import copied, on_cpu, without_gpu
from deploykit.frontends.pytorch.importing import imported_file, imported_module
from deploykit.frontends.pytorch.modes import evaluating, keeping_modes
from deploykit.frontends.pytorch.quiet import muted
from deploykit.frontends.pytorch.recordings.attributes import as_recorded
from deploykit.frontends.pytorch.user_code import explained
from deploykit.recipe import Recipe, names_a_module, split_source
from deploykit.support.units import listed


@dataclass(frozen=True)
class Network:
    module: nn.Module
    method: str
    notes: list[str]
    restored: Sequence[Change] = ()  # the plain attributes that a checkpoint has set

    @property
    def name(self) -> str:
        """`Class.method`, which is the same for `Net.encoder` and for that submodule itself."""
        member = attrgetter(self.method)(self.module)
        path, _, method = (f"{self.method}.forward" if isinstance(member, nn.Module) else self.method).rpartition(".")
        owner = attrgetter(path)(self.module) if path else self.module
        return f"{getattr(owner, 'original_name', type(owner).__name__)}.{method}"  # TorchScript knows it too


@contextmanager
def opened(recipe: Recipe, live: Any = None) -> Iterator[Network]:
    """In evaluation mode and float32 or float64, on the CPU. A live module, or a method of one, is left as it was."""
    path, names = split_source(recipe.model)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # what the user's code prints is no part of --json
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(without_gpu())
        torch.default_generator.manual_seed(0)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())  # the user's file may set it on import
        checkpoint = Checkpoint.read(recipe.weights) if recipe.weights else None
        if live is not None:
            yield _from_live(live, recipe, checkpoint, stack)
        elif path.suffix.lower() == ".py" or names_a_module(recipe.model):
            yield _from_code(recipe, checkpoint, stack)
        else:
            yield _loaded(_saved(path), ".".join(names) or "forward", recipe, checkpoint)


def _loaded(
    module: nn.Module, method: str, recipe: Recipe, checkpoint: Checkpoint | None, taken: Collection[str] = ()
) -> Network:
    """`taken` are the arguments that the constructor had from the checkpoint."""
    module = unwrapped(module)
    if is_quantized(module):
        raise DeploykitError(QUANTIZED)
    if not _is_float32_on_cpu(module) and not _is_float32_on_cpu(module.cpu()) and not is_float64(module):
        module.float()
    if checkpoint is None:
        return Network(evaluating(module), method, [])
    stated = {*taken, *(recipe.args if isinstance(recipe.args, dict) else ())}
    restored = restore(module, method, checkpoint, _weights_key(recipe), stated)
    notes = [f"{checkpoint.path.name} gave the constructor {listed(sorted(taken))}"] if taken else []
    return Network(evaluating(module), method, notes + restored.notes, restored.changes)


def _weights_key(recipe: Recipe) -> tuple[str, ...]:
    return tuple(recipe.weights_key.split(".")) if recipe.weights_key else ()


def _from_code(recipe: Recipe, checkpoint: Checkpoint | None, stack: ExitStack) -> Network:
    """What differs when the model is made a second time is random, and so not what was trained."""
    network = _made(code := imported(recipe, stack), recipe, checkpoint)
    if recipe.weights is False or (checkpoint and not unsaved_tensors(network.module)):
        return network
    if (again := _made(code, recipe, checkpoint)).module is network.module:  # the file makes it as it is imported
        with patch.dict(sys.modules), ExitStack() as inner:
            del sys.modules[code.__name__]
            again = _made(imported(recipe, inner), recipe, checkpoint)
    name = type(network.module).__name__
    if not checkpoint and (names := random_parameters(network.module, again.module)):
        raise DeploykitError(
            f"this {name} is untrained: it has other values for {listed(names, 3)} each time that it is made. "
            "Give its checkpoint as `weights`. To export it untrained, set `weights = false`."
        )
    if names := random_attributes(network.module, again.module, network.method):
        raise DeploykitError(
            f"this {name} has other values for {listed(names, 3)} each time that it is made, and a state_dict holds "
            "only registered layers and buffers. Save the trained model with torch.save(model), and give that as "
            "`weights`."
        )
    return network


def _made(code: ModuleType, recipe: Recipe, checkpoint: Checkpoint | None) -> Network:
    """A module that was saved whole needs no constructor. One that fits is better, for the hooks that it adds."""
    try:
        module, method, taken = _constructed(code, recipe, checkpoint)
        return _loaded(module, method, recipe, checkpoint, taken)
    except DeploykitError:
        name, *rest = split_source(recipe.model)[1] or [""]
        cls: Any = getattr(code, name, None)
        is_class = isinstance(cls, type) and issubclass(cls, nn.Module) and not _is_factory_method(cls, "".join(rest))
        if checkpoint and is_class and not recipe.args and checkpoint.whole(cls, _weights_key(recipe)) is not None:
            with suppress(DeploykitError):
                return _loaded(blank(cls), ".".join(rest) or "forward", recipe, checkpoint)
        raise


def drop_leftovers(network: Network) -> list[str]:
    """Give the constructor's value back to each saved attribute that the method assigns. The result names them."""
    _, written = attributes_reached(network.module, network.method)
    for change in (leftovers := [change for change in network.restored if change.attribute in written]):
        vars(change.module)[change.attribute] = change.before
    return [change.place for change in leftovers]


def _from_live(live: Any, recipe: Recipe, checkpoint: Checkpoint | None, stack: ExitStack) -> Network:
    live = _program_module(live) if isinstance(live, torch.export.ExportedProgram) else live
    module, method = (live, "forward") if isinstance(live, nn.Module) else (getattr(live, "__self__", None), "")
    if not isinstance(module, nn.Module):
        raise DeploykitError(f"a {type(live).__name__} is no source. Give a path, an nn.Module or a method of one.")
    own, set_back = module, stack.enter_context(as_recorded(module, [folder for _, folder in recipe.data if folder]))
    if checkpoint or not _is_float32_on_cpu(module):
        with stage("copying the module"):
            own = copied(module)
    stack.enter_context(keeping_modes(own))
    network = _loaded(own, method or live.__name__, recipe, checkpoint)
    if set_back:
        network.notes.append(
            f"it starts as the recorded calls did, and not with its present {listed(sorted(set_back))}"
        )
    return network


def imported(recipe: Recipe, stack: ExitStack) -> ModuleType:
    path, _ = split_source(recipe.model)
    by_name = names_a_module(recipe.model)
    if not by_name and not path.is_file():
        raise DeploykitError(f"{path} does not exist. Paths are relative to the recipe.")
    try:
        with on_cpu():
            return stack.enter_context(
                imported_module(str(path), recipe.folder) if by_name else imported_file(path, recipe.folder)
            )
    except (Exception, SystemExit) as cause:
        advice = 'It must run here, with training code under `if __name__ == "__main__":`.'
        if isinstance(cause, ModuleNotFoundError):
            advice = f"Install what provides {cause.name}, or put the folder that holds it on PYTHONPATH."
        raise DeploykitError(f"{path} failed on import: {explained(cause)}. {advice}") from cause


def _constructed(code: ModuleType, recipe: Recipe, checkpoint: Checkpoint | None) -> tuple[nn.Module, str, list[str]]:
    """The module, its method, and the arguments that the checkpoint gave.

    The first names after the file lead to a class, a function that makes a module, or a module.
    """
    path, names = split_source(recipe.model)
    if not names or not hasattr(code, names[0]):
        classes = [name for name, x in vars(code).items() if isinstance(x, type) and issubclass(x, nn.Module)]
        cause = f"has no {names[0]!r}" if names else f"needs a class, as in {path.name}:Net"
        advice = suggestion(names[0] if names else "", classes) if classes else "It defines no nn.Module."
        raise DeploykitError(f"{path} {cause}. {advice}")
    maker = getattr(code, names[0])
    count = 2 if names[1:] and _is_factory_method(maker, names[1]) else 1
    name, made = ".".join(names[:count]), getattr(maker, names[1]) if count == 2 else maker
    saved: dict[str, Any] = {}
    try:
        if not isinstance(maker := made, nn.Module):
            saved = saved_arguments(checkpoint, maker, recipe.args) if checkpoint else {}
            with on_cpu():
                made = called(maker, recipe.args, **saved)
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
    method = ".".join(names[count:]) or "forward"
    if checkpoint and made is not maker:
        read = without_dropout_layers(modules[0], attributes_reached(modules[0], method)[0])
        check_defaults(checkpoint, maker, modules[0], {*saved, *names_given(maker, recipe.args)}, read)
    return modules[0], method, list(saved)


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


def is_float64(module: nn.Module) -> bool:
    """It stays so, since it is the truth that its float32 graph is held to."""
    return {x.dtype for x in module.parameters() if x.is_floating_point()} == {torch.float64}


def _is_float32_on_cpu(module: nn.Module) -> bool:
    """A float64 buffer beside float32 weights is meant to be one, such as a running sum."""
    tensors = [*module.parameters(), *(x for x in module.buffers() if x.dtype != torch.float64 or not x.is_cpu)]
    return all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in tensors)
