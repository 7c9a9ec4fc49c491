"""Save the calls that a model gets from the user's own code, and their results, as samples."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deploykit.errors import DeploykitError
from deploykit.frontends.keras_listening import KerasListener
from deploykit.frontends.keras_source import is_keras_model
from deploykit.frontends.keras_to_onnx import overridden
from deploykit.samples import saving_samples
from deploykit.samples.recording import SampleRecording

if TYPE_CHECKING:
    from deploykit.frontends.pytorch.recordings.listening import Listener


@contextmanager
def record(model: Any, folder: str | Path = "calibration", *, streams: bool = True) -> Iterator[None]:
    """Within a `with` block, each call of `model` becomes a sample in `folder`, which is written at the block's end.

    `model` is an `nn.Module`, a method of one, a Keras model or an ONNX Runtime session. If it has state, whether fed
    back by the caller or kept by the model, each stream of calls is one sample. `streams=False` keeps calls apart.
    """
    listener = _listener(model, recording := SampleRecording())
    # Unlike a forward hook, a stand-in sees any method's calls, and those of TorchScript too.
    stand_in = wraps(getattr(listener.owner, listener.name))(lambda *given, **keywords: listener(*given, **keywords))
    with saving_samples(folder) as draft:
        with listener.listening(Path(folder)), overridden(listener.owner, **{listener.name: stand_in}):
            yield
        if not recording:
            advice = "Give record the object, or the method of it, that your code calls."
            if listener.called_instead == listener.name:
                advice = "Your code took that method from the module before the block. Take it inside the block."
            elif listener.called_instead:
                advice = f"It called `{listener.called_instead}`. Give that method to both record and build."
            raise DeploykitError(
                f"nothing was recorded: the block never called this {type(listener.owner).__name__}'s "
                f"`{listener.name}`. {advice}"
            )
        recording.write(draft, streams)


def _listener(model: Any, recording: SampleRecording) -> "Listener | KerasListener | _SessionListener":
    if is_keras_model(owner := getattr(model, "__self__", model)):
        return KerasListener(owner, recording)
    if hasattr(model, "run") and hasattr(model, "get_outputs"):
        return _SessionListener(model, recording)
    if "torch" not in sys.modules:
        raise DeploykitError(
            f"a {type(model).__name__} cannot be recorded. Give an nn.Module, a Keras model or an InferenceSession."
        )
    from deploykit.frontends.pytorch.recordings.listening import Listener

    return Listener(model, recording)


class _SessionListener:
    name, called_instead = "run", ""

    def __init__(self, session: Any, recording: SampleRecording) -> None:
        self.owner, self._run, self._recording = session, session.run, recording
        recording.method, recording.named_results = self.name, True

    def __call__(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *rest: Any, **more: Any
    ) -> Any:
        results = self._run(output_names, input_feed, *rest, **more)
        inputs = {name: np.array(x.numpy() if hasattr(x, "numpy") else x) for name, x in input_feed.items()}
        named = zip(output_names or [output.name for output in self.owner.get_outputs()], results, strict=True)
        outputs = {name: x for name, x in named if isinstance(x, np.ndarray) and not x.dtype.hasobject}
        self._recording.add(inputs, outputs)
        return results

    def listening(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext()
