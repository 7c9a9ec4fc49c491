"""The constructor's arguments that a training checkpoint holds beside its weights."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.arguments import Config, parameter_classes
from deploykit.frontends.pytorch.checkpoints.constructors import (
    handed_on,
    has_default,
    mentioned_by,
    names_given,
    parameters_of,
)
from deploykit.frontends.pytorch.checkpoints.files import HYPER_PARAMETERS, Checkpoint, Key
from deploykit.frontends.pytorch.checkpoints.pickles import Pickled, attributes_of, is_module
from deploykit.frontends.pytorch.checkpoints.progress import is_progress, is_trainers, is_trainers_state
from deploykit.frontends.pytorch.checkpoints.reviving import Reviver, are_alike
from deploykit.frontends.pytorch.classes import is_pytorchs
from deploykit.frontends.pytorch.structures import children

# Where Lightning and people's own training scripts keep them.
_MODEL = re.compile("model|net|network")
TABLE = re.compile(
    rf"(({_MODEL.pattern}|init|constructor|train(ing)?|run|exp(eriment)?|best)_?)?"
    r"((kw)?args|opts?|options|cfg|conf(ig(uration)?)?|settings|hps?|(h|hyper_?)?param(eter)?s|meta(data)?"
    r"|arch(itecture)?)(_dict)?"
)
_CONFIG = re.compile("(model_)?(cfg|conf(ig)?|args|hparams)")
_KEYWORDS = re.compile(rf"(({_MODEL.pattern})_?)?kwargs|(init|constructor)_?(kw)?args")
LONGEST_TABLE = 64  # a longer one is a vocabulary, and its keys are no names
_MAX_NESTING = 4
NEVER_MATTERS = re.compile(".*(batch(?!_first|_?norm)|device|cuda|training).*")
_FOR_TRAINING = re.compile(r"lr.*|.*(_lr|learning_rate|drop|decay|epoch|optim|sched|warmup|loss|seed).*")


def saved_arguments(checkpoint: Checkpoint, maker: Callable[..., Any], given: Mapping[str, Any] | list) -> dict:
    """Those that `maker` takes and the recipe's `args` do not give, as in Lightning's `load_from_checkpoint`."""
    saved, parameters = checkpoint.top, inspect.signature(maker).parameters
    reviver, found, named = _reviver(checkpoint, maker), {}, parameters_of(maker)
    for name in named.keys() & saved.keys():
        if not is_progress(name, saved[name]):
            value = reviver.value(saved[name], name, named[name].default)
            found[name] = Config(value) if TABLE.fullmatch(name) and type(value) is dict else value
    if isinstance(saved.get("args"), tuple | list) and "kwargs" in saved:
        found |= zip(named, reviver.value(saved["args"], "args"), strict=False)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    mentioned = mentioned_by(maker) - named.keys()
    tables = _tables(checkpoint, reviver, {name: p.default for name, p in named.items()})
    for table, settings in tables.items():
        if table[0] == HYPER_PARAMETERS and isinstance(whole := saved.get("hparams_name"), str) and whole in named:
            found |= {} if table[1:] else {whole: Config(settings)}
        elif named.keys().isdisjoint(table):
            is_for_it = table == (HYPER_PARAMETERS,) or _KEYWORDS.fullmatch(table[-1])
            keywords = {name for name in settings if (is_for_it and name[:1] != "_") or repr(name) in mentioned}
            found |= {name: x for name, x in settings.items() if name in named or (takes_any and name in keywords)}
    for name in filter(TABLE.fullmatch, named.keys() - found.keys()):
        if config := _config(named[name], parameter_classes(maker).get(name), tables, mentioned):
            found[name] = config
    stated = names_given(maker, given)
    return {name: value for name, value in found.items() if name not in stated}


def check_defaults(
    checkpoint: Checkpoint, maker: Callable[..., Any], module: nn.Module, settled: Container[str], read: Container[str]
) -> None:
    """A value that only has an argument's name, as `config.encoder.heads` has, may be the one that training gave it."""
    if isinstance(maker, type) and checkpoint.whole(maker, ()) is not None:  # which has its settings in it
        return
    saved, reviver = defaultdict[str, dict[str, Any]](dict), _reviver(checkpoint, maker)
    for key, x in checkpoint.entries.items():
        if isinstance(x, Pickled) and x.name == "scalar" and isinstance(number := reviver.value(x, ""), np.generic):
            x = number.item()
        if key and _is_plain(x) and _may_be_a_setting(checkpoint, key):
            saved[key[-1].lower()][".".join(key)] = x
    for name, parameter in (handed_on(maker, module) | parameters_of(maker)).items():
        places, default = saved.get(name.lower(), {}), parameter.default
        if name in settled or _is_idle(name, read) or not (default is None or _is_plain(default)):
            continue
        if places and not any(are_alike(x, default) for x in places.values()):
            place, x = next(iter(places.items()))
            raise DeploykitError(
                f"{checkpoint.path} holds {place} = {x!r}, and the default of `{name}` is {default!r}. "
                f"Give the `{name}` that the model was trained with in `args`, or with --arg."
            )


def _may_be_a_setting(checkpoint: Checkpoint, key: Key) -> bool:
    """Not the trainer's, no word of a vocabulary, and nothing that goes to a layer with its weights."""
    entries = checkpoint.entries
    # `opt` may be options or an optimizer.
    around = [("" if TABLE.fullmatch(name) else name, entries.get(key[:n])) for n, name in enumerate(key, 1)]
    if "_extra_state" in key or any(is_trainers(*each) for each in around):
        return False
    table = entries.get(key[:-1])
    return any(map(TABLE.fullmatch, key[:-1])) or (isinstance(table, Mapping) and len(table) <= LONGEST_TABLE)


def _config(
    parameter: inspect.Parameter, cls: type | None, tables: Mapping[Key, dict[str, Any]], mentioned: set[str]
) -> Config:
    """For a parameter such as `cfg`, when the checkpoint has another name for its table."""
    default = {} if parameter.default is parameter.empty else children(parameter.default) or {}
    if fields := default.keys() | getattr(cls, "__dataclass_fields__", ()):
        saved = {name: x for table in tables.values() for name, x in table.items() if name in fields}
        return Config(saved and default | saved)
    outermost = [table for path, table in tables.items() if len(path) == 1]
    if parameter.default is not parameter.empty:  # it may have been left out, so the table must have something for it
        is_config = parameter.default is None and _CONFIG.fullmatch(parameter.name)
        outermost = [table for table in outermost if is_config and any(mentioned & {key, repr(key)} for key in table)]
    return Config(outermost[-1] if outermost else {})


def check_settings(checkpoint: Checkpoint, module: nn.Module, settled: Container[str], read: Container[str]) -> None:
    """A setting that the constructor did not take must not be one that the model has another value for.

    `read` are the names that the exported method can read.
    """
    found, layers = _tables(checkpoint, _reviver(checkpoint, type(module)), {}), list(module.modules())
    for table, name, saved in [(table, *item) for table, settings in found.items() for item in settings.items()]:
        if name in settled or _is_idle(name, read) or not _is_plain(saved):
            continue
        # A training script's options are about much more than the model.
        is_left_out = name in read and name not in vars(module) and any(has_default(x, name) for x in layers)
        parts = layers if table == (HYPER_PARAMETERS,) or is_left_out else [module]
        holders = [holder for part in parts for holder in (vars(part), vars(part).get("_hparams"))]
        own = [holder[name] for holder in holders if isinstance(holder, Mapping) and name in holder]
        own = [x for x in own if _is_plain(x) and isinstance(x, tuple | list) == isinstance(saved, tuple | list)]
        if own and not any(are_alike(value, saved) for value in own):
            raise DeploykitError(
                f"{checkpoint.path} was trained with {name} = {saved!r}, but this {type(module).__name__} has "
                f"{own[0]!r}. Name the class that takes `{name}` as `model`, or make the model with that value."
            )


def without_dropout_layers(module: nn.Module, read: set[str]) -> set[str]:
    """A rate of dropout can matter only where the user's own code holds it as a number."""
    own = [vars(layer) for layer in module.modules() if not is_pytorchs(type(layer))]
    return {name for name in read if "drop" not in name or any(_is_plain(x.get(name)) for x in own)}


def _is_idle(name: str, read: Container[str]) -> bool:
    return bool(NEVER_MATTERS.fullmatch(name) or (_FOR_TRAINING.fullmatch(name) and name not in read))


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
