"""WAV and FLAC files as the samples and results of a model whose input is a waveform."""

import math
from pathlib import Path

import numpy as np
import soundfile

from deploykit.errors import DeploykitError
from deploykit.samples.interface import Arrays, Interface, Tensor
from deploykit.support.units import shape_text
from deploykit.symbolic.axes import is_batch

SUFFIXES = (".wav", ".flac")
MAX_VALUES = 1 << 29
_UNKNOWN_LENGTH = 2**63 - 1  # as libsndfile has it
MOST_CHANNELS = 8  # of a result; a wider output is features, and not sound


def read_audio(path: Path, interface: Interface) -> Arrays:
    """The model's input: floats from -1 to 1, or int16 as it is stored."""
    if len(interface.inputs) != 1:
        names = [tensor.name for tensor in interface.inputs]
        raise DeploykitError(f"sound gives one input, but the model takes {names}. Put the others in [fix].")
    (tensor,) = interface.inputs
    try:
        with path.open("rb") as stored, soundfile.SoundFile(stored) as file:
            if file.samplerate != interface.sample_rate:
                raise DeploykitError(
                    f"its rate is {file.samplerate} Hz, and the model's is {interface.sample_rate} Hz. Resample it."
                )
            if file.frames == _UNKNOWN_LENGTH:
                raise DeploykitError("it does not state its length, as when it was written to a pipe. Save it again.")
            if file.frames * file.channels > MAX_VALUES:
                raise DeploykitError(f"it holds over {MAX_VALUES:,} values, the limit. Split it.")
            sound = file.read(file.frames, "float32", always_2d=True)  # some codecs cannot seek, and need the count
    except soundfile.LibsndfileError as error:
        raise DeploykitError(f"it cannot be read as sound ({error.error_string}) Save it again.") from error
    if tensor.dtype == "int16":
        sound = (sound * 2**15).round().clip(-(2**15), 2**15 - 1).astype(np.int16)
    return {tensor.name: _laid_out(sound, tensor, interface)}


def write_wav(path: Path, result: np.ndarray, output: Tensor, interface: Interface, comment: str) -> None:
    """As 32-bit floats, which nothing clips, or else as int16."""
    calls = result if interface.stacks_calls else result[None]
    time = 1 + _time_axis(output, interface)
    channels = math.prod(size for axis, size in enumerate(calls.shape) if axis not in (0, time))
    if channels > MOST_CHANNELS:
        raise DeploykitError(f"{output.name!r} has shape {list(result.shape)}, which is no waveform. Name another.")
    subtype = "PCM_16" if result.dtype == np.int16 else "FLOAT"
    with (
        path.open("wb") as stored,
        soundfile.SoundFile(stored, "w", interface.sample_rate, channels, subtype, format="WAV") as file,
    ):
        file.comment = comment
        file.write(np.moveaxis(calls, time, 1).reshape(-1, channels))


def comment_of(path: Path) -> str | None:
    try:
        with path.open("rb") as stored, soundfile.SoundFile(stored) as file:
            return file.comment
    except soundfile.LibsndfileError:
        return None


def sound_seconds(call: Arrays, interface: Interface) -> float:
    """How long the sound in one call's inputs lasts. 0 unless the model takes a waveform."""
    if not interface.sample_rate:
        return 0
    tensor = max(interface.inputs, key=lambda tensor: call[tensor.name].size)
    return (call[tensor.name].shape or (1,))[_time_axis(tensor, interface)] / interface.sample_rate


def _time_axis(tensor: Tensor, interface: Interface) -> int:
    """The last dynamic dimension that is no batch, or else the largest size.

    In ["x_0", 16000], the first is a batch.
    """
    shape = tensor.shape
    if interface.stream in shape:
        return shape.index(interface.stream)
    sizes = [dim if isinstance(dim, int) else 0 for dim in shape]
    free = [axis for axis, dim in enumerate(shape) if isinstance(dim, str) and not is_batch(dim)]
    if free and (free != [0] or max(sizes) <= MOST_CHANNELS):
        return free[-1]
    return max(reversed(range(len(shape))), key=sizes.__getitem__, default=0)


def _laid_out(sound: np.ndarray, tensor: Tensor, interface: Interface) -> np.ndarray:
    """From [samples, channels]. A model with states takes frame after frame, and zeros fill the last."""
    (length, channels), time = sound.shape, _time_axis(tensor, interface)
    others = [dim if isinstance(dim, int) else 1 for axis, dim in enumerate(tensor.shape) if axis != time]
    if not length:
        raise DeploykitError("it holds no sound.")
    if not tensor.shape or math.prod(others) != channels:
        raise DeploykitError(
            f"it has {channels} channel(s), which do not fit the model's input {tensor.name!r} "
            f"{shape_text(tensor.shape)}. Convert it, or give arrays if that input is no waveform."
        )
    if not interface.stacks_calls:
        return np.moveaxis(sound.reshape(length, *others), 0, time)
    size = tensor.shape[time]
    frame = size if isinstance(size, int) else min(length, interface.bounds.get(size, (1, None))[1] or length)
    frames = np.pad(sound, [(0, -length % frame), (0, 0)]).reshape(-1, frame, *others)
    return np.moveaxis(frames, 1, 1 + time)
