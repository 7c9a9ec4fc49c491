"""Save the calls that a model gets from the user's own code, and their results, as samples."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.samples import saving_samples
from deploykit.samples.recording import Recording


@contextmanager
def record(model: Any, folder: str | Path = "calibration", *, streams: bool = True) -> Iterator[None]:
    """Within a `with` block, each call of `model` becomes a sample in `folder`, which is written at the block's end.

    `model` is an `nn.Module`, a method of one, or an ONNX Runtime session. If it has state, whether fed back by the
    caller or kept in attributes, each stream of calls becomes one sample. `streams=False` keeps the calls apart.
    """
    recording = Recording()
    owner, name, listening = _listener(model, recording)
    recording.method = name
    with saving_samples(folder) as draft:
        with _replaced(owner, name, listening):
            yield
        if not recording:
            raise DeploykitError(
                f"nothing was recorded: the block never called this {type(owner).__name__}'s `{name}`. "
                "Give record the object, or the method of it, that your code calls."
            )
        recording.write(draft, streams)


def _listener(model: Any, recording: Recording) -> tuple[Any, str, Callable[..., Any]]:
    if hasattr(model, "run") and hasattr(model, "get_outputs"):
        recording.named_results = True
        return model, "run", _session_listener(model, recording)
    if "torch" not in sys.modules:
        raise DeploykitError(f"a {type(model).__name__} cannot be recorded. Give an nn.Module or an InferenceSession.")
    from deploykit.frontends.pytorch.listening import listener

    return listener(model, recording)


def _session_listener(session: Any, recording: Recording) -> Callable[..., Any]:
    run, every_output = session.run, [output.name for output in session.get_outputs()]

    def listening(output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *rest: Any, **more: Any) -> Any:
        results = run(output_names, input_feed, *rest, **more)
        inputs = {name: np.array(x.numpy() if hasattr(x, "numpy") else x) for name, x in input_feed.items()}
        named = zip(output_names or every_output, results, strict=True)
        outputs = {name: x for name, x in named if isinstance(x, np.ndarray) and not x.dtype.hasobject}
        recording.add(inputs, outputs)
        return results

    return listening


@contextmanager
def _replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """On this object alone. Unlike a forward hook, it sees any method's calls, and those of TorchScript too."""
    method, own = getattr(owner, name), vars(owner).get(name)
    vars(owner)[name] = wraps(method)(function)
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own
