"""See each piece of the user's code as it starts to run, and find the globals that it names."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from deploykit.frontends.pytorch.tables import Global
from deploykit.frontends.pytorch.user_code import is_library, is_users

Watcher = Callable[[FrameType], None]


@contextmanager
def watching(starts: Watcher | None, on_line: Watcher | None = None) -> Iterator[None]:
    """`starts` is shown the first frame of each piece of code. With None, nothing is watched for a while."""
    seen: dict[int, CodeType] = {}

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if id(code := frame.f_code) not in seen:
            seen[id(code)] = code
            is_importing = getattr(frame.f_globals.get("__spec__"), "_initializing", False)
            is_generated = code.co_filename.startswith("<") and is_library(frame.f_globals.get("__name__", ""))
            if starts and is_users(code.co_filename) and not is_importing and not is_generated:
                starts(frame)
        if on_line and event == "line":
            on_line(frame)
        return trace if on_line and is_users(code.co_filename) else None

    outer = sys.gettrace()
    sys.settrace(trace if starts else None)
    try:
        yield
    finally:
        sys.settrace(outer)


class Globals:
    """Each global has one `Global`, so that its path stays the same."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, str], Global] = {}

    def new_in(self, code: CodeType, namespace: dict[str, Any]) -> list[tuple[str, Global]]:
        """As roots. Those of another module of the user's count too, as in `config.count`."""
        instructions = list(dis.get_instructions(code))
        places = [(namespace, each.argval) for each in instructions if each.opname.endswith("_GLOBAL")]
        modules = [namespace.get(name) for _, name in places]
        modules += [sys.modules.get(each.argval) for each in instructions if each.opname == "IMPORT_NAME"]
        for module in modules:
            if isinstance(module, ModuleType) and is_users(vars(module).get("__file__") or "<frozen>"):
                names = [name for name in code.co_names if not name.startswith("__")]
                places += [(vars(module), name) for name in names]
                inner = [vars(module).get(name) for name in names]
                modules += [each for each in inner if isinstance(each, ModuleType) and each not in modules]
        new = {(id(table), name): Global(table, name) for table, name in places}
        new = {key: place for key, place in new.items() if key not in self.known}
        self.known |= new
        return [(place.name, place) for place in new.values()]
