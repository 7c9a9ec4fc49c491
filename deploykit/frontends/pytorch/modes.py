"""Training mode, where it changes a module's results."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from deploykit.errors import DeploykitError
from deploykit.frontends.pytorch.classes import own_members


def layers_in_training(module: nn.Module) -> list[str]:
    """Those whose results it changes. Many a module that has no use for `eval` is left in training mode."""
    return [
        name
        for name, part in module.named_modules()
        if part.training
        and (getattr(part, "track_running_stats", False) or _has_dropout(part) or _reads_mode(type(part)))
    ]


def evaluating(module: nn.Module) -> nn.Module:
    """One that is in evaluation mode but for a layer may be meant so, to draw dropout or use a batch's statistics."""
    before = [] if module.training else layers_in_training(module)
    after = layers_in_training(module.eval())
    for name in (name for name in before if name not in after):
        raise DeploykitError(
            f"this {type(module).__name__} is in evaluation mode, but its layer `{name}` is in training mode, where "
            "it gives other results. Call eval() on the whole model before you save or export it."
        )
    return module


@contextmanager
def keeping_modes(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        yield
    finally:
        if modes[module]:
            module.train()  # a class may do more there, as LoRA takes its update out of the weights again
        for part, is_training in modes.items():
            part.training = is_training


def _has_dropout(part: nn.Module) -> bool:
    """On a GPU, it leaves no trace in the CPU's random numbers."""
    rate = getattr(part, "p" if "Dropout" in type(part).__name__ else "dropout", 0)
    return isinstance(rate, float) and rate > 0


def _reads_mode(cls: type) -> bool:
    methods = [inspect.unwrap(x) for _, x in own_members(cls) if inspect.isfunction(x)]
    return any("training" in x.__code__.co_names for x in methods)
