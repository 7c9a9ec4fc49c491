"""Imports follow the pipeline's one direction, and each thing has one name and one home."""

import ast
import re
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from deploykit.machines import ISAS

PACKAGE = Path(__file__).parents[1] / "deploykit"
# A package or module may import from those of a lower rank.
ORDER = """
    errors < toml_files < __init__ symbolic machines < support < samples < accuracy < graph < formats recipe < passes
    < decoding < frontends compiler < artifact < quantizer < harness < npu < commands < cli < __main__
"""
RANKS = {package: rank for rank, packages in enumerate(ORDER.split("<"), 1) for package in packages.split()}
FILES = sorted(PACKAGE.rglob("*.py"))


@cache
def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


@cache
def imports(path):
    return list(imported_by(ast.walk(parsed(path))))


def imported_by(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_every_package_has_a_rank():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in FILES} == RANKS.keys()


def test_no_stage_imports_a_later_one():
    backwards = []
    for path in FILES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            other = name[1] if name[0] == "deploykit" and name[1:] else None
            if other in RANKS and other != own and RANKS[other] >= RANKS[own]:
                backwards.append((str(path.relative_to(PACKAGE)), ".".join(name)))
    assert backwards == []


def test_the_capture_builds_on_its_earlier_folders():
    order = ["rewriting", "tracing", "values", "branching", "python", "bounding", "carrying", "operators"]
    backwards = [
        (path.name, ".".join(name))
        for place, folder in enumerate(order)
        for path in (PACKAGE / "frontends/pytorch/capture" / folder).glob("*.py")
        for name in imports(path)
        if name[3:4] == ["capture"] and name[4] not in order[: place + 1]
    ]
    assert backwards == []


def test_no_modules_import_each_other_as_they_load():
    files = {path.relative_to(PACKAGE.parent).with_suffix("").parts: path for path in FILES}
    modules = {parts[:-1] if parts[-1] == "__init__" else parts: path for parts, path in files.items()}
    needs = {
        module: {name if name in modules else name[:-1] for name in map(tuple, imported_by(parsed(path).body))}
        for module, path in modules.items()
    }
    TopologicalSorter(needs).prepare()  # raises CycleError, which names the modules


def test_no_two_public_classes_share_a_name():
    homes = defaultdict(list)
    for path in FILES:
        for node in parsed(path).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path.relative_to(PACKAGE)))
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


@pytest.mark.parametrize(
    ("library", "homes"),
    [("tvm", ["compiler/kernels/tir.py", "compiler/kernels/c_source.py"]), ("torch", ["frontends/pytorch"])],
)
def test_a_heavy_library_has_one_home(library, homes):
    users = [path for path in FILES if any(name[0] == library for name in imports(path))]
    assert users and all(any(path.is_relative_to(PACKAGE / home) for home in homes) for path in users)


PROCESSORS = {
    *ISAS,
    *(name for isa in ISAS.values() for name in (isa.architecture.name, *isa.architecture.aliases)),
    *("x86", "armv7", "avx", "avx512", "vnni", "dotprod", "sdot", "smlad", "helium", "cortex", "riscv", "wasm32"),
}
MACHINE_WORDS = re.compile(rf"(?i)(?<![a-z])({'|'.join(map(re.escape, sorted(PROCESSORS)))})(?![a-z])")
SYSTEM_CALLS = re.compile(
    r"""(?x) /proc\b | /sys/ | \bSIG[A-Z]{3,4}\b | AF_UNIX | sched_[gs]etaffinity | register_at_fork
    | \bos\.(fork|kill|killpg|waitpid|mkfifo|symlink|setsid|nice|getuid)\b | \.symlink_to\b | platform\.system
    | (import|from)\ (signal|fcntl|resource|socket|socketserver|pty|termios)\b
    | \#include\ <(unistd|sched|signal|pthread|dlfcn|fcntl|windows|sys/\w+|linux/\w+)\.h>"""
)


def test_only_machines_names_a_processor_or_a_system_call():
    found = [
        f"{name}:{number}: {match[0]}"
        for path in sorted(PACKAGE.rglob("*"))
        if path.suffix in (".py", ".c", ".h", ".j2")
        and not (name := path.relative_to(PACKAGE).as_posix()).startswith("machines/")
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if (match := MACHINE_WORDS.search(line) or SYSTEM_CALLS.search(line))
    ]
    assert found == []
