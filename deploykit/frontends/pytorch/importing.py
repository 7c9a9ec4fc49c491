"""Import the user's code as its own project would, and leave no trace of it afterwards."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

_UNNAMED = "_deploykit_net"  # the package of a file whose folder has no name that Python can use
_PROJECT_FILES = (".git", "pyproject.toml", "setup.py", "requirements.txt")


@contextmanager
def imported_file(path: Path, home: Path) -> Iterator[ModuleType]:
    """It may import from its package, its neighbours, and the folders up to `home` or its project's root."""
    path = path.resolve()
    packages = _packages(path)
    first = packages[0].parent if packages else path.parent
    with _searching(first, _project_folders(path, home.resolve()), program=str(path)):
        name = _top_name(packages)
        for depth, folder in enumerate(packages or [path.parent]):
            name = f"{name}.{folder.name}" if depth else name
            _import_package(name, folder, initialize=bool(packages))
        name += "." + path.stem.replace(".", "_")
        if name not in sys.modules:  # its package may have imported it
            loader = SourceFileLoader(name, str(path))
            loader.exec_module(_registered(importlib.util.spec_from_loader(name, loader)))
        yield sys.modules[name]


@contextmanager
def imported_module(name: str, home: Path) -> Iterator[ModuleType]:
    """`package.module`, from `home` or from what is installed."""
    home = home.resolve()
    for root in (home, home / "src"):
        if (file := root.joinpath(*name.split(".")).with_suffix(".py")).is_file():
            with imported_file(file, home) as module:
                yield module
            return
    with _searching(home, [home / "src"], program=name):
        yield importlib.import_module(name)


@contextmanager
def _searching(first: Path, last: list[Path], program: str) -> Iterator[None]:
    """What is imported from these folders is forgotten afterwards, since another model's files may have its names."""
    before = set(sys.modules)
    with (
        patch.object(sys, "path", [str(first), *sys.path, *map(str, last)]),
        patch.object(sys, "argv", [program]),
        patch.object(sys, "dont_write_bytecode", True),
    ):
        importlib.invalidate_caches()
        try:
            yield
        finally:
            new = sys.modules.keys() - before
            local = {name for name in new if "." not in name and _found_in(sys.modules[name], [first, *last])}
            for name in new:
                if name.partition(".")[0] in {_UNNAMED, *local}:
                    del sys.modules[name]


def _found_in(module: ModuleType, folders: list[Path]) -> bool:
    spec = getattr(module, "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(place and Path(place).parent in folders for place in places)


def _packages(path: Path) -> list[Path]:
    """The packages around a file, outermost first. A relative import shows one even where __init__.py is missing."""
    imports = [node for node in ast.walk(ast.parse(path.read_bytes(), str(path))) if isinstance(node, ast.ImportFrom)]
    depth = max((node.level for node in imports), default=0)
    further = takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents[depth:])
    return [*path.parents[:depth], *further][::-1]


def _project_folders(path: Path, home: Path) -> list[Path]:
    project = next((f for f in path.parents if any((f / name).exists() for name in _PROJECT_FILES)), path.parent)
    return [folder for folder in path.parents if folder.is_relative_to(home) or folder.is_relative_to(project)]


def _top_name(packages: list[Path]) -> str:
    name = packages[0].name if packages else ""
    taken = name in sys.modules or name in sys.stdlib_module_names
    return name if name.isidentifier() and not taken else _UNNAMED


def _import_package(name: str, folder: Path, initialize: bool) -> None:
    if name in sys.modules:
        return
    file = folder / "__init__.py"
    if initialize and file.is_file():
        loader = SourceFileLoader(name, str(file))
        # It often imports all of a project's training code, of which the model needs nothing.
        with suppress(Exception):
            loader.exec_module(_registered(importlib.util.spec_from_loader(name, loader)))
    else:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        _registered(spec)


def _registered(spec: ModuleSpec | None) -> ModuleType:
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if spec.name.count("."):
        package, _, name = spec.name.rpartition(".")
        vars(sys.modules[package]).setdefault(name, module)
    return module
