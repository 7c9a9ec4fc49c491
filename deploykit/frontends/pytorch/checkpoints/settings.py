"""The constructor's arguments that a training checkpoint holds beside its weights."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.arguments import Config, parameter_classes
from deploykit.frontends.pytorch.checkpoints.files import HYPER_PARAMETERS, Checkpoint, Key
from deploykit.frontends.pytorch.checkpoints.pickles import attributes_of, is_module
from deploykit.frontends.pytorch.checkpoints.progress import is_progress, is_trainers_state
from deploykit.frontends.pytorch.checkpoints.reviving import Reviver, are_alike
from deploykit.frontends.pytorch.structures import children

# Where Lightning and people's own training scripts keep them.
_MODEL = re.compile("model|net|network")
TABLE = re.compile(
    rf"(({_MODEL.pattern}|init|train(ing)?|run|exp(eriment)?|best)_?)?"
    r"((kw)?args|opts?|options|cfg|conf(ig(uration)?)?|settings|hps?|(h|hyper_?)?param(eter)?s|meta(data)?"
    r"|arch(itecture)?)"
)
_MAX_NESTING = 4
NEVER_MATTERS = re.compile(".*(drop|batch(?!_first|_?norm)|device|cuda|training).*")
_FOR_TRAINING = re.compile(r"lr.*|.*(_lr|learning_rate|decay|epoch|optim|sched|warmup|loss|seed).*")


def saved_arguments(checkpoint: Checkpoint, maker: Callable[..., Any], given: Mapping[str, Any] | list) -> dict:
    """Those that `maker` takes and the recipe's `args` do not give, as in Lightning's `load_from_checkpoint`."""
    saved, parameters = checkpoint.top, inspect.signature(maker).parameters
    reviver, found, named = _reviver(checkpoint, maker), {}, _named_parameters(maker)
    for name in named.keys() & saved.keys():
        if not is_progress(name, saved[name]):
            value = reviver.value(saved[name], name, named[name].default)
            found[name] = Config(value) if TABLE.fullmatch(name) and type(value) is dict else value
    if isinstance(saved.get("args"), tuple | list) and "kwargs" in saved:
        found |= zip(named, reviver.value(saved["args"], "args"), strict=False)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    tables = _tables(checkpoint, reviver, {name: p.default for name, p in named.items()})
    for table, settings in tables.items():
        if table[0] == HYPER_PARAMETERS and isinstance(whole := saved.get("hparams_name"), str) and whole in named:
            found |= {} if table[1:] else {whole: Config(settings)}
        elif named.keys().isdisjoint(table):
            is_for_it = takes_any and table == (HYPER_PARAMETERS,)
            found |= {name: x for name, x in settings.items() if name in named or (is_for_it and name[:1] != "_")}
    for name in filter(TABLE.fullmatch, named.keys() - found.keys()):
        if config := _config(named[name], parameter_classes(maker).get(name), tables):
            found[name] = config
    stated = given.keys() if isinstance(given, Mapping) else list(parameters)[: len(given)]
    return {name: value for name, value in found.items() if name not in stated}


def _named_parameters(maker: Any) -> dict[str, inspect.Parameter]:
    """With those of its bases that have defaults, as far as `**kwargs` hands them on."""
    bases = [base for base in getattr(maker, "__mro__", ()) if not base.__module__.startswith("torch.")]
    constructors = [x for base in bases if inspect.isfunction(x := vars(base).get("__init__"))]
    named, passed = dict[str, inspect.Parameter](), set[Any]()
    for depth, function in enumerate([maker, *constructors[1:]]):
        parameters = inspect.signature(function).parameters.values()
        own = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in named]
        named |= {p.name: p for p in own if not depth or (p.default is not p.empty and p.name not in passed)}
        if not constructors or not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
        # The keywords that it passes itself.
        passed.update(*(x for x in inspect.unwrap(constructors[depth]).__code__.co_consts if isinstance(x, tuple)))
    return named


def _config(parameter: inspect.Parameter, cls: type | None, tables: Mapping[Key, dict[str, Any]]) -> Config:
    """For a parameter such as `cfg`, when the checkpoint has another name for its table."""
    default = {} if parameter.default is parameter.empty else children(parameter.default) or {}
    if fields := default.keys() | getattr(cls, "__dataclass_fields__", ()):
        saved = {name: x for table in tables.values() for name, x in table.items() if name in fields}
        return Config(saved and default | saved)
    outermost = [table for path, table in tables.items() if len(path) == 1]
    return Config(outermost[-1] if outermost and parameter.default is parameter.empty else {})


def check_settings(checkpoint: Checkpoint, module: nn.Module, settled: Container[str], read: Container[str]) -> None:
    """A setting that the constructor did not take must not be one that the model has another value for.

    `read` are the names that the exported method can read.
    """
    found = _tables(checkpoint, _reviver(checkpoint, type(module)), {})
    for table, name, saved in [(table, *item) for table, settings in found.items() for item in settings.items()]:
        is_idle = NEVER_MATTERS.fullmatch(name) or (_FOR_TRAINING.fullmatch(name) and name not in read)
        if name in settled or is_idle or not _is_plain(saved):
            continue
        # A training script's options are about much more than the model.
        parts = module.modules() if table == (HYPER_PARAMETERS,) else [module]
        holders = [holder for part in parts for holder in (vars(part), vars(part).get("_hparams"))]
        own = [holder[name] for holder in holders if isinstance(holder, Mapping) and name in holder]
        own = [x for x in own if _is_plain(x) and isinstance(x, tuple | list) == isinstance(saved, tuple | list)]
        if own and not any(are_alike(value, saved) for value in own):
            raise DeploykitError(
                f"{checkpoint.path} was trained with {name} = {saved!r}, but this {type(module).__name__} has "
                f"{own[0]!r}. Name the class that takes `{name}` as `model`, or make the model with that value."
            )


def _is_plain(value: Any) -> bool:
    return all(isinstance(x, int | float | str) for x in (value if isinstance(value, tuple | list) else [value]))


def _tables(checkpoint: Checkpoint, reviver: Reviver, defaults: dict[str, Any]) -> dict[Key, dict[str, Any]]:
    """By the names that lead to them, the most specific last."""

    def inside(path: Key, entries: Mapping[Any, Any]) -> Iterator[tuple[Key, dict[str, Any]]]:
        for name, entry in entries.items():
            is_item = isinstance(name, int) and not path  # of a tuple, as in torch.save((weights, args))
            is_table = isinstance(name, str) and (TABLE.fullmatch(name) or _MODEL.fullmatch(name))
            if (is_item or is_table) and not is_module(entry) and len(path) < _MAX_NESTING:
                # An object of a class that only the training script has is read by its attributes.
                raw = (dict(entry) if isinstance(entry, dict) else {}) | attributes_of(entry)
                if is_trainers_state(raw):
                    continue
                if (items := children(reviver.value(entry, str(name), defaults))) is None:
                    items = {key: reviver.value(x, key, defaults.get(key)) for key, x in raw.items()}
                may_be_weights = is_item or _MODEL.fullmatch(name) or name in ("params", "parameters")
                items = {k: x for k, x in items.items() if not (may_be_weights and isinstance(x, torch.Tensor))}
                yield (*path, str(name)), {key: x for key, x in items.items() if isinstance(key, str)}
                yield from inside((*path, str(name)), {key: raw.get(key, x) for key, x in items.items()})

    saved = checkpoint.saved
    tables = dict(inside((), children(saved) or {})) if isinstance(saved, dict | tuple | list) else {}
    return {path: tables[path] for path in sorted(tables, key=_how_specific) if tables[path]}


def _how_specific(path: Key) -> tuple[Any, ...]:
    """`config` says more of the model than `train_config` does."""
    return path[0] == HYPER_PARAMETERS, any(map(_MODEL.match, path)), len(path), "_" not in path[0], path


def _reviver(checkpoint: Checkpoint, maker: Any) -> Reviver:
    home = maker if isinstance(maker, type) else type("Home", (), {"maker": maker, "__module__": maker.__module__})
    return Reviver(checkpoint.path, home, "Give that argument in `args`, or name a function that makes the model.")
