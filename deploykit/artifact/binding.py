"""Call a deploykit artifact from Python. This file needs numpy alone, and each artifact has a copy.

model = load()                        # the artifact that this file is in; or load("path/to/artifact")
outputs = model.run({"x": x})         # a dict of fresh arrays; calls are independent
stream = model.stream()               # for a model with state, which it carries
outputs = stream.step({"x": frame})
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import math
import os
import platform
import threading
import weakref
from collections.abc import Callable, Mapping
from ctypes import c_int, c_size_t, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

FORMAT_VERSION = 1
# The C API's statuses, by their numbers.
STATUSES = (
    ("OK", "success"),
    ("BAD_SIZE", "a run-time size is out of range, or does not fit the model"),
    ("BAD_INDEX", "a token, index or sequence length is out of range"),
    ("OVER_LIMIT", "a loop or a computed size passed its stated maximum"),
    ("NULL_POINTER", "a pointer is null"),
    ("SHORT_WORKSPACE", "the workspace is too small"),
    ("UNSUPPORTED_CPU", "this CPU lacks instructions that the library uses"),
    ("NO_NPU_LIBRARY", "the NPU's library, librknnrt.so, is not installed"),
    ("NPU_FAILED", "the NPU failed, or the workspace was not opened"),
)
# An open workspace starts with this many bytes that stand for the NPU.
NPU_HANDLE_BYTES = 16
_MAX_PLANS = 1024
_Buffers = list[tuple[str, np.ndarray]]


class ModelError(Exception):
    """A damaged artifact, inputs that do not fit the model, or a call that failed."""


def load(folder: str | os.PathLike[str] = Path(__file__).parent.parent) -> Model:
    return Model(folder)


class Model:
    """A loaded artifact. Any number of threads may use it at once, and calls release the GIL."""

    def __init__(self, folder: str | os.PathLike[str], error: type[Exception] = ModelError) -> None:
        self._error = error
        try:
            self.manifest = read_manifest(Path(folder))
            self._library = _Library(Path(folder), self.manifest)
        except ModelError as cause:
            raise error(str(cause)) from None
        self._sessions = threading.local()
        _MODELS.add(self)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs for these inputs. A model with state starts from its first state."""
        return self.stream().step(inputs) if self._library.has_state else self._call(inputs, None)

    def stream(self) -> Stream:
        return Stream(self)

    def _call(self, inputs: Mapping[str, Any], state: int | None) -> dict[str, np.ndarray]:
        # A step of a small model takes a few microseconds, so inputs of a form seen before skip every check.
        # Copying them is quicker than asking numpy for their addresses.
        try:
            plan = self._sessions.current.plans[tuple([(name, x.shape, x.dtype) for name, x in inputs.items()])]
        except (AttributeError, KeyError, TypeError):
            inputs, plan = self._prepare(inputs)
        call, address, buffers, outputs, produced, _ = plan
        for name, buffer in buffers:
            buffer[...] = inputs[name]
        call.state = state
        if status := self._library.invoke(address):
            raise self._error(f"{self.manifest['name']}: {STATUSES[status][1]}.")
        return {name: buffer.copy() for name, buffer in (produced() if produced else outputs)}

    def _prepare(self, inputs: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], _Plan]:
        try:
            arrays, sizes = check_inputs(self.manifest["interface"], inputs)
            if not hasattr(self._sessions, "current"):
                self._sessions.current = _Session(self._library, self.manifest)
            form = tuple((name, arrays[name].shape, arrays[name].dtype) for name in inputs)
            session = self._sessions.current
            return arrays, session.plans.get(form) or session.add_plan(form, arrays, sizes)
        except ModelError as cause:
            raise self._error(f"{self.manifest['name']}: {cause}") from None


class Stream:
    """A model's state, carried from one step to the next. One thread at a time may use a stream."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state, self._address = _allocate(model.manifest["memory"]["state"])
        self.reset()

    def step(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs for these inputs. A step that fails leaves the state as it was."""
        return self._model._call(inputs, self._address)

    def reset(self) -> None:
        if self._model._library.has_state:
            self._model._library.reset(self._address)

    def save(self) -> bytes:
        """The state, as the bytes of the C API's struct."""
        return self._state.tobytes()

    def restore(self, saved: bytes) -> None:
        if len(saved) != self._state.size:
            raise self._model._error(f"this model's state has {self._state.size} bytes, and that has {len(saved)}.")
        self._state[...] = np.frombuffer(saved, np.uint8)

    def copy(self) -> Stream:
        """A stream that goes on from the same state, on its own."""
        twin = Stream(self._model)
        twin.restore(self.save())
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Stream:
        return self.copy()


class _Call(ctypes.Structure):
    """The header's NAME_call."""

    _fields_ = (
        ("state", c_void_p),
        ("workspace", c_void_p),
        ("workspace_size", c_size_t),
        *((field, c_void_p) for field in ("sizes", "tensors", "dims", "parallel_for", "pool")),
    )


class _Plan(NamedTuple):
    """A call with all its arguments in place, for inputs of one form."""

    call: _Call
    address: c_void_p
    inputs: _Buffers
    outputs: _Buffers
    produced: Callable[[], _Buffers] | None  # if the outputs' shapes vary, the parts that the last call filled
    pointed_to: tuple[np.ndarray, ...]


class _Session:
    """One thread's memory for one model: an arena that grows, shared by all its plans."""

    def __init__(self, library: _Library, manifest: dict[str, Any]) -> None:
        self.library, self.interface = library, manifest["interface"]
        self.plans: dict[tuple[Any, ...], _Plan] = {}
        self.arena, self.address = _allocate(NPU_HANDLE_BYTES)
        self.threads: tuple[Any, ...] = ()
        if manifest["npu"]:
            _check(library.open(self.address, NPU_HANDLE_BYTES))
            self._on_end(library.close, ctypes.create_string_buffer(self.arena.tobytes()))
        if manifest["threads"] > 1 and (pool := library.pool_create(manifest["threads"])):
            self.threads = (library.parallel_for, pool)
            self._on_end(library.pool_destroy, pool)

    def _on_end(self, release: Any, handle: Any) -> None:
        owner = os.getpid()  # a forked child has neither the threads nor the device
        # At exit, a daemon thread may still be inside a call.
        weakref.finalize(self, lambda: os.getpid() == owner and release(handle)).atexit = False

    def add_plan(self, form: tuple[Any, ...], arrays: dict[str, np.ndarray], sizes: list[int]) -> _Plan:
        outputs = self.interface["outputs"]
        ranks = [len(output["shape"]) for output in outputs]
        size_array, dims, workspace = np.array(sizes, np.int64), np.zeros(sum(ranks), np.int64), c_size_t()
        _check(self.library.plan(size_array.ctypes.data, ctypes.byref(workspace), dims.ctypes.data))
        tensors = [(name, array.shape, array.dtype) for name, array in arrays.items()]
        for output, shape in zip(outputs, _split(dims.tolist(), ranks), strict=True):
            tensors.append((output["name"], shape, np.dtype(output["dtype"])))

        offsets, end = [], workspace.value
        for _, shape, dtype in tensors:
            offsets.append(end + -end % 64)
            end = offsets[-1] + math.prod(shape) * dtype.itemsize
        if end > self.arena.size:
            handle = self.arena[:NPU_HANDLE_BYTES]
            self.arena, self.address = _allocate(end + end // 4)
            self.arena[:NPU_HANDLE_BYTES] = handle
            self.plans.clear()
        if len(self.plans) == _MAX_PLANS:
            self.plans.clear()

        views = [(n, np.ndarray(s, t, self.arena, offset)) for (n, s, t), offset in zip(tensors, offsets, strict=True)]
        pointed_to = size_array, np.array([self.address + offset for offset in offsets], np.uintp), dims
        call = _Call(None, self.address, workspace.value, *(x.ctypes.data for x in pointed_to), *self.threads)
        inputs, results = views[: len(arrays)], views[len(arrays) :]
        produced = _produced_parts(results, dims) if any(output["varies"] for output in outputs) else None
        self.plans[form] = _Plan(call, c_void_p(ctypes.addressof(call)), inputs, results, produced, pointed_to)
        return self.plans[form]


class _Library:
    """The artifact's C functions."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        name, target = manifest["name"], manifest["target"]

        def function(library: ctypes.CDLL, suffix: str, result: Any, *arguments: Any) -> Any:
            found = library[f"{name}_{suffix}"]
            found.restype, found.argtypes = result, arguments
            return found

        model = _open_library(folder, manifest, f"lib/lib{name}.so")
        if function(model, "check_cpu", c_int)():
            raise _foreign(folder, target, f"this CPU lacks {target['isa']}")
        self.plan = function(model, "plan", c_int, c_void_p, c_void_p, c_void_p)
        self.invoke = function(model, "invoke", c_int, c_void_p)
        self.has_state = bool(manifest["interface"]["states"])
        if self.has_state:
            self.reset = function(model, "reset", c_int, c_void_p)
        if manifest["npu"]:
            self.open = function(model, "open", c_int, c_void_p, c_size_t)
            self.close = function(model, "close", None, c_void_p)
        if manifest["threads"] > 1:
            pool = _open_library(folder, manifest, f"lib/{name}_pool.so")
            self.pool_create = function(pool, "pool_create", c_void_p, c_int)
            self.pool_destroy = function(pool, "pool_destroy", None, c_void_p)
            self.parallel_for = ctypes.cast(function(pool, "pool_parallel_for", None), c_void_p)


_LIBRARIES: dict[str, ctypes.CDLL] = {}
_MODELS: weakref.WeakSet[Model] = weakref.WeakSet()


def _open_library(folder: Path, manifest: dict[str, Any], file: str) -> ctypes.CDLL:
    digest = manifest["files"][file]
    with open_checked(folder, manifest, file) as opened:
        if digest not in _LIBRARIES:
            # The loader knows a library by its path, and would answer a rebuilt one's path with the old code.
            # A descriptor that stays open is a path of its own.
            descriptor = os.dup(opened.fileno())
            try:
                _LIBRARIES[digest] = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
            except OSError as cause:
                os.close(descriptor)
                raise _foreign(
                    folder, manifest["target"], f"this {platform.machine()} Python cannot load it"
                ) from cause
    return _LIBRARIES[digest]


def _forget_sessions() -> None:
    for model in _MODELS:
        model._sessions = threading.local()


os.register_at_fork(after_in_child=_forget_sessions)


def _foreign(folder: Path, target: dict[str, Any], why: str) -> ModelError:
    return ModelError(
        f"{folder} was built for {target['name']}, and {why}. Load it on its target, compile with `--target host`, "
        "or use `deploykit run`, which has an emulator."
    )


def _check(status: int) -> None:
    if status:
        raise ModelError(f"{STATUSES[status][1]}.")


def _allocate(size: int) -> tuple[np.ndarray, int]:
    """Bytes that start on a cache line, and their address."""
    memory = np.zeros(size + 64, np.uint8)
    address = memory.ctypes.data
    return memory[-address % 64 :][:size], address + -address % 64


def _produced_parts(outputs: _Buffers, dims: np.ndarray) -> Callable[[], _Buffers]:
    @lru_cache(16)
    def parts(_: bytes) -> _Buffers:
        shapes = _split(dims.tolist(), [buffer.ndim for _, buffer in outputs])
        return [(name, np.ndarray(shapes[i], buffer.dtype, buffer)) for i, (name, buffer) in enumerate(outputs)]

    return lambda: parts(dims.tobytes())


def _split(dims: list[int], ranks: list[int]) -> list[tuple[int, ...]]:
    remaining = iter(dims)
    return [tuple([next(remaining) for _ in range(rank)]) for rank in ranks]


def check_inputs(interface: dict[str, Any], inputs: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], list[int]]:
    """The inputs in the model's order and types, and the run-time sizes that they give."""
    names = [info["name"] for info in interface["inputs"]]
    if not isinstance(inputs, Mapping):
        raise ModelError(f"inputs go in a dict with the keys {names}, and this is a {type(inputs).__name__}.")
    if set(inputs) != set(names):
        carried = any(state["name"] in inputs for state in interface["states"])
        hint = " A stream carries the state itself." if carried else ""
        raise ModelError(f"the inputs are {names}, and the call gave {list(inputs)}.{hint}")
    arrays: dict[str, np.ndarray] = {}
    sizes: dict[str, int] = {}
    for info in interface["inputs"]:
        name, shape = info["name"], list(info["shape"])
        array = arrays[name] = _cast(name, inputs[name], np.dtype(info["dtype"]))
        for dim, given in zip(shape, array.shape, strict=False):
            if isinstance(dim, str) and array.ndim == len(shape) and sizes.setdefault(dim, given) != given:
                raise ModelError(f"input {name!r} has {dim} = {given}, and an earlier axis gave {sizes[dim]}.")
        if list(array.shape) != [sizes.get(dim, dim) for dim in shape]:
            raise ModelError(f"input {name!r} must have the shape {shape}, and has {list(array.shape)}.")
    for size in interface["sizes"]:
        if not size["least"] <= (given := sizes[size["name"]]) <= size["limit"]:
            fix = " Export the model with a higher limit." if given > size["limit"] else ""
            raise ModelError(f"{size['name']} is {given}, and must be from {size['least']} to {size['limit']}.{fix}")
    return arrays, [sizes[size["name"]] for size in interface["sizes"]]


def _cast(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """Floats may round. Any other cast must keep every value."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as cause:
        raise ModelError(f"input {name!r} is not an array: {cause}") from None
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise ModelError(f"input {name!r} must be {dtype}, and is {array.dtype}.")
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, array):
        raise ModelError(f"input {name!r} must be {dtype}, and has {array.dtype} values that do not fit that.")
    return cast


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "manifest.json"
    if not path.is_file():
        raise ModelError(f"{folder} is not an artifact: it has no manifest.json. `deploykit compile` makes one.")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {manifest['format_version']}, and this deploykit reads up to "
                f"{FORMAT_VERSION}. Upgrade deploykit."
            )
        if manifest.pop("checksum") == checksum(manifest):
            return manifest
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ModelError(f"{path} is damaged, or is not deploykit's. Copy or compile the artifact again.")


def checksum(manifest: dict[str, Any]) -> str:
    """Buffers are sized from the manifest, so a damaged one must not be believed."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def open_checked(folder: Path, manifest: dict[str, Any], file: str) -> BinaryIO:
    path = folder / file
    if not path.is_file():
        raise ModelError(f"{path} is missing. Copy or compile the artifact again.")
    opened = path.open("rb")
    if hashlib.sha256(opened.read()).hexdigest() != manifest["files"][file]:
        opened.close()
        raise ModelError(f"{path} is damaged: it does not match the manifest. Copy or compile the artifact again.")
    return opened
