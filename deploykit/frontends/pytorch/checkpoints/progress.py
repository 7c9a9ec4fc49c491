"""Tell the entries of a checkpoint that are about training, and about no model."""

import re
from collections.abc import Mapping
from typing import Any

from deploykit.frontends.pytorch.checkpoints.pickles import attributes_of

# An optimizer, a scheduler and a gradient scaler have a `gamma`, a `threshold` or a `scale` of their own.
_TRAINERS_STATE = {"param_groups", "base_lrs", "_last_lr", "_growth_tracker"}
_PROGRESS = re.compile(
    r"((global|cur(rent)?|best|last|start|train)_)?(epoch|step|iter(ation)?)"
    r"|(.*_)?(opt|optim(izer)?s?|sched(uler)?s?|rng|random_states?|callbacks|loops|loss(es)?|hist(ory)?)"
    r"(_states?(_dicts?)?|_config|_cfg|_(kw)?args|_params)?"
)
# A model may anneal by these. Its own `step` is more often a hop.
SCHEDULED_BY = re.compile(r"(.*_)?epoch|global_step")
_WEIGHTS = re.compile(r"(.*_)?(model|net|state|state_dict)")


def is_trainers_state(entry: Any) -> bool:
    return not _TRAINERS_STATE.isdisjoint([*(entry if isinstance(entry, Mapping) else ()), *attributes_of(entry)])


def is_trainers(name: str, entry: Any) -> bool:
    is_idle_scaler = name.endswith("scaler") and (entry is None or (type(entry) is dict and not entry))
    return bool(_PROGRESS.fullmatch(name)) or is_trainers_state(entry) or is_idle_scaler


def is_progress(name: str, entry: Any) -> bool:
    """The trainer's own, or a set of weights. `d_model` and `time_step` are neither."""
    return is_trainers(name, entry) or bool(_WEIGHTS.fullmatch(name) and isinstance(entry, Mapping))
