"""The constructor's arguments that a training checkpoint holds beside its weights."""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.arguments import Config
from deploykit.frontends.pytorch.checkpoints.files import HYPER_PARAMETERS, Checkpoint, Key
from deploykit.frontends.pytorch.checkpoints.pickles import attributes_of, is_module
from deploykit.frontends.pytorch.checkpoints.reviving import Reviver, are_alike
from deploykit.frontends.pytorch.structures import children

# Where Lightning and people's own training scripts keep them.
_MODEL = re.compile("model|net|network")
TABLE = re.compile(
    rf"(({_MODEL.pattern}|init)_?)?((kw)?args|opts?|options|cfg|conf(ig(uration)?)?|settings|hps?"
    r"|(h|hyper_?)?param(eter)?s|meta(data)?|arch(itecture)?)"
)
_MAX_NESTING = 4
# An optimizer, a scheduler and a gradient scaler have a `gamma`, a `threshold` or a `scale` of their own.
_TRAINERS_STATE = {"param_groups", "base_lrs", "_last_lr", "_growth_tracker"}
PROGRESS = re.compile(r"(.*_)?(epoch|step|iter(ation)?|loss|optimizer|scheduler|scaler|model|net|state|state_dict)")
_FOR_TRAINING = re.compile(
    r"lr.*|.*(_lr|learning_rate|drop|decay|batch(?!_first|_?norm)|epoch|optim|sched|warmup|loss|seed|device|cuda|training).*"
)


def saved_arguments(checkpoint: Checkpoint, maker: Callable[..., Any], given: Mapping[str, Any] | list) -> dict:
    """Those that `maker` takes and the recipe's `args` do not give, as in Lightning's `load_from_checkpoint`."""
    saved, parameters = checkpoint.saved, inspect.signature(maker).parameters
    saved = saved if isinstance(saved, dict) and not is_module(saved) else {}
    reviver, found = _reviver(checkpoint, maker), {}
    named = {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for name in named.keys() & saved.keys():
        if not PROGRESS.fullmatch(name):
            value = reviver.value(saved[name], name, named[name].default)
            found[name] = Config(value) if TABLE.fullmatch(name) and type(value) is dict else value
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    for table, settings in _tables(checkpoint, reviver, {name: p.default for name, p in named.items()}).items():
        if table[0] == HYPER_PARAMETERS and isinstance(whole := saved.get("hparams_name"), str) and whole in named:
            found |= {} if table[1:] else {whole: Config(settings)}
        elif named.keys().isdisjoint(table):
            is_for_it = takes_any and table == (HYPER_PARAMETERS,)
            found |= {name: x for name, x in settings.items() if name in named or (is_for_it and name[:1] != "_")}
    stated = given.keys() if isinstance(given, Mapping) else list(parameters)[: len(given)]
    return {name: value for name, value in found.items() if name not in stated}


def check_settings(checkpoint: Checkpoint, module: nn.Module, settled: Container[str]) -> None:
    """A setting that the constructor did not take must not be one that the model has another value for."""
    found = _tables(checkpoint, _reviver(checkpoint, type(module)), {})
    for table, name, saved in [(table, *item) for table, settings in found.items() for item in settings.items()]:
        if name in settled or _FOR_TRAINING.fullmatch(name) or not isinstance(saved, bool | int | float | str):
            continue
        # A training script's options are about much more than the model.
        parts = module.modules() if table == (HYPER_PARAMETERS,) else [module]
        holders = [holder for part in parts for holder in (vars(part), vars(part).get("_hparams"))]
        own = [holder[name] for holder in holders if isinstance(holder, Mapping) and name in holder]
        own = [value for value in own if isinstance(value, bool | int | float | str)]
        if own and not any(are_alike(value, saved) for value in own):
            raise DeploykitError(
                f"{checkpoint.path} was trained with {name} = {saved!r}, but this {type(module).__name__} has "
                f"{own[0]!r}. Name the class that takes `{name}` as `model`, or make the model with that value."
            )


def _tables(checkpoint: Checkpoint, reviver: Reviver, defaults: dict[str, Any]) -> dict[Key, dict[str, Any]]:
    """By the names that lead to them, the most specific last."""

    def inside(path: Key, entries: Mapping[Any, Any]) -> Iterator[tuple[Key, dict[str, Any]]]:
        for name, entry in entries.items():
            is_item = isinstance(name, int) and not path  # of a tuple, as in torch.save((weights, args))
            is_table = isinstance(name, str) and (TABLE.fullmatch(name) or _MODEL.fullmatch(name))
            if (is_item or is_table) and not is_module(entry) and len(path) < _MAX_NESTING:
                # An object of a class that only the training script has is read by its attributes.
                raw = (dict(entry) if isinstance(entry, dict) else {}) | attributes_of(entry)
                if not _TRAINERS_STATE.isdisjoint(raw):
                    continue
                if (items := children(reviver.value(entry, str(name), defaults))) is None:
                    items = {key: reviver.value(x, key, defaults.get(key)) for key, x in raw.items()}
                may_be_weights = is_item or _MODEL.fullmatch(name) or name in ("params", "parameters")
                items = {k: x for k, x in items.items() if not (may_be_weights and isinstance(x, torch.Tensor))}
                yield (*path, str(name)), {key: x for key, x in items.items() if isinstance(key, str)}
                yield from inside((*path, str(name)), {key: raw.get(key, x) for key, x in items.items()})

    saved = checkpoint.saved
    tables = dict(inside((), children(saved) or {})) if isinstance(saved, dict | tuple | list) else {}
    order = sorted(
        tables, key=lambda path: (path[0] == HYPER_PARAMETERS, any(map(_MODEL.match, path)), len(path), path)
    )
    return {path: tables[path] for path in order if tables[path]}


def _reviver(checkpoint: Checkpoint, maker: Any) -> Reviver:
    home = maker if isinstance(maker, type) else type("Home", (), {"maker": maker, "__module__": maker.__module__})
    return Reviver(checkpoint.path, home, "Give that argument in `args`, or name a function that makes the model.")
