"""Put all that a checkpoint holds of a model into it, and say what was left."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from deploykit.errors import stage
from deploykit.frontends.pytorch.checkpoints.beside import Beside
from deploykit.frontends.pytorch.checkpoints.files import HYPER_PARAMETERS, Checkpoint
from deploykit.frontends.pytorch.checkpoints.pickles import Pickled, is_module
from deploykit.frontends.pytorch.checkpoints.reviving import Change, Reviver
from deploykit.frontends.pytorch.checkpoints.settings import check_settings, without_dropout_layers
from deploykit.frontends.pytorch.checkpoints.trained_forms import Key, settle
from deploykit.frontends.pytorch.checkpoints.untrained import attributes_reached
from deploykit.frontends.pytorch.checkpoints.weights import COMPILED, PARALLEL, load_weights
from deploykit.support.units import listed

_ADVICE = "Keep its values in tensors or plain attributes, or name a function that loads the model with torch.load."


@dataclass
class Restored:
    notes: list[str]
    changes: list[Change]  # to plain attributes


def restore(module: nn.Module, method: str, checkpoint: Checkpoint, under: Key, stated: Collection[str]) -> Restored:
    """`stated` are the arguments that the constructor was given. They overrule attributes of their names."""
    reviver, file, notes = Reviver(checkpoint.path, type(module), _ADVICE), checkpoint.path.name, []
    template = checkpoint.whole(type(module), under)
    if is_blank := template is not None and not module.state_dict():
        reviver.fill(template, module, but=stated)
    # The class's own way to take what it put into a Lightning checkpoint.
    if "state_dict" in checkpoint.top and hasattr(module, "on_load_checkpoint"):
        with stage(f"giving {file} to `on_load_checkpoint`"):
            module.on_load_checkpoint(reviver.value(checkpoint.saved, "checkpoint"))
    prefix = load_weights(module, checkpoint, under)
    own, argument = checkpoint.entries.get(prefix), checkpoint.entries.get((HYPER_PARAMETERS, *prefix[1:]))
    if not is_blank and is_module(whole := next(filter(is_module, (own, argument, template)), None)):
        reviver.fill(whole, module, but=stated)
        if whole is not own or prefix[: len(under)] != under:  # its weights are not the chosen ones
            load_weights(module, checkpoint, under)
        if whole.name != type(module).__qualname__:
            notes.append(f"{file} holds a {whole.name}, which runs with the code of {type(module).__name__}")
    elif not is_blank and (parts := _whole_parts(module, checkpoint, prefix)):
        for name, part in parts.items():
            reviver.fill(part, module.get_submodule(name), name)
        load_weights(module, checkpoint, under)  # a state dict may lie beside them
    beside = Beside(checkpoint, prefix, reviver, stated)
    beside.assign(module)
    read, written = attributes_reached(module, method)
    read = without_dropout_layers(module, read)
    beside.check(module, read - written)
    check_settings(checkpoint, module, stated, read)
    settle(module)
    if reviver.changes and not is_blank:
        notes.append(f"{file} also gave {listed(sorted(change.place for change in reviver.changes))}")
    if unused := beside.unused():
        notes.append(f"{file} also holds {listed(unused)}, which this model does not use")
    return Restored(notes, reviver.changes)


def _whole_parts(module: nn.Module, checkpoint: Checkpoint, prefix: Key) -> dict[str, Pickled]:
    """The layers that were each saved whole, as in `{"encoder": encoder, "decoder": decoder}`."""
    return {
        name: saved
        for name, layer in module.named_children()
        for wrapper in ((), (PARALLEL,), (COMPILED,))
        if is_module(saved := checkpoint.entries.get((*prefix, name, *wrapper)))
        and saved.name == type(layer).__qualname__
    }
