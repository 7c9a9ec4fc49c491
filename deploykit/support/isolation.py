"""Run native libraries in a second process, so that their crashes become exceptions and their prints go unseen.

One worker serves the whole program. It starts on first use, and again after a crash. Functions travel to it by name,
so their modules should be quick to import.
"""

import atexit
import gc
import itertools
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_START = "import sys; sys.path[:] = sys.argv[1:]; from deploykit.support.isolation import serve; serve()"
_IMPORT_PATH = [str(Path(folder).absolute()) for folder in sys.path]  # before a model's own folder is added to it


def collect_garbage_rarely() -> None:
    """For a process of deploykit's own. The libraries' millions of objects make each collection slow."""
    gc.set_threshold(50_000, 2, 5)


@contextmanager
def without_importing(module: str) -> Iterator[None]:
    """For a library that imports `module` if it can, for a feature that deploykit does not use.

    One that is loaded is hidden too: TVM would compile a C++ bridge to an older PyTorch.
    """
    loaded, sys.modules[module] = sys.modules.get(module), None  # type: ignore[assignment]
    try:
        yield
    finally:
        if loaded:
            sys.modules[module] = loaded
        else:
            del sys.modules[module]


def call(function: Callable[..., R], *arguments: Any) -> R:
    """`function(*arguments)` in the worker. Its exception or crash is raised here as a `RuntimeError`."""
    with _lock:
        return _running_worker().call(function, *arguments)


class Isolated(Generic[T]):
    """An object that lives in the worker. After a crash it is made again, so it should not change once made."""

    def __init__(self, make: Callable[..., T], *arguments: Any) -> None:
        self._key, self._recipe = next(_keys), (make, arguments)
        with _lock:
            self._make_in(_running_worker())

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        with _lock:
            if (worker := _running_worker()) is not self._worker:
                self._make_in(worker)
            return worker.call(_call_method, self._key, method, arguments)

    def _make_in(self, worker: "_Worker") -> None:
        worker.call(_make_object, self._key, *self._recipe)
        weakref.finalize(self, worker.unused.append, self._key)
        self._worker = worker


class _Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.unused: list[int] = []  # objects to drop, along with the next request
        self._printed = TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *_IMPORT_PATH],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            cwd=Path(__file__).parents[2],  # so that it holds no folder of the user's open
        )
        atexit.register(self.stop)

    @property
    def usable(self) -> bool:
        """A copy of this program, such as `multiprocessing` makes, needs a worker of its own."""
        return self.owner == os.getpid() and self._process.poll() is None

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        unused = [self.unused.pop() for _ in range(len(self.unused))]
        request = pickle.dumps((unused, function, arguments), pickle.HIGHEST_PROTOCOL)
        try:
            pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            result, failure = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            result, failure = None, f"it crashed ({self._cause_of_death()})"
            self.stop()
        except BaseException:  # such as Ctrl-C, after which the next reply would answer the wrong request
            self.stop()
            raise
        if failure is not None:
            raise RuntimeError(failure)
        return result

    def _cause_of_death(self) -> str:
        from deploykit.machines import host  # the worker imports this module too, and should start quickly

        status = self._process.wait()
        if crash := host().crash_name(status):
            return crash
        self._printed.seek(0)
        return self._printed.read().decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {status}"

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.owner == os.getpid() and not self._printed.closed:
            self._process.kill()
            with suppress(OSError), self._printed, self._process:  # closes the pipes, and waits
                pass


_lock, _keys = threading.Lock(), itertools.count()
_workers: list[_Worker] = []


def _running_worker() -> _Worker:
    if _workers and not _workers[0].usable:
        _workers.pop().stop()
    if not _workers:
        _workers.append(_Worker())
    return _workers[0]


# The rest runs in the worker.

_objects: dict[int, object] = {}


def _make_object(key: int, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    _objects[key] = make(*arguments)


def _call_method(key: int, method: Callable[..., R], arguments: tuple[Any, ...]) -> R:
    return method(_objects[key], *arguments)


def serve() -> None:
    collect_garbage_rarely()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()
    while True:
        try:
            unused, function, arguments = pickle.loads(requests.get())
            for key in unused:
                del _objects[key]
            reply = pickle.dumps((function(*arguments), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply = pickle.dumps((None, str(error) or type(error).__name__))
        replies.write(reply)
        replies.flush()


def _read_requests(requests: SimpleQueue[bytes]) -> None:
    """On a thread of its own, so that the worker ends with its parent even in the middle of an endless loop."""
    with os.fdopen(os.dup(0), "rb") as pipe:
        try:
            while True:
                requests.put(pickle.load(pipe))
        finally:
            os._exit(0)
