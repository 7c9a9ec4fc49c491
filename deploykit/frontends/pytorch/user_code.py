"""Tell the user's code from PyTorch's and ours, so that a message names their line."""

import linecache
import sys
import sysconfig
import traceback
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType

# PyTorch does its algebra of sizes with the last three.
_PACKAGES = ("deploykit", "torch", "numpy", "sympy", "mpmath", "typing_extensions")
_LIBRARIES = [
    Path(file).parent if file.endswith("__init__.py") else Path(file)
    for file in (str(spec.origin) for spec in map(find_spec, _PACKAGES) if spec)
]
_WRITTEN_AS_THEIRS = Path(__file__).with_name("wrappers.py")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@cache
def is_users(file: str) -> bool:
    """Any other package that the model calls counts as theirs."""
    if (path := Path(file)) == _WRITTEN_AS_THEIRS:
        return True
    is_standard = path.is_relative_to(_STANDARD_LIBRARY) and not is_installed(file)
    is_generated = file.startswith(("<frozen", "<eval_with_key>"))
    return not (is_standard or is_generated or any(map(path.is_relative_to, _LIBRARIES)))


@cache
def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def is_written_by_user(code: CodeType) -> bool:
    """And not for them by Python, as the methods of a dataclass are."""
    return is_users(code.co_filename) and not (code.co_filename == "<string>" and code.co_name.startswith("__"))


def is_library(module: str) -> bool:
    """By a module's name, for code that has no file."""
    top = module.partition(".")[0]
    return top in _PACKAGES or top.startswith("namedtuple_") or (top in sys.stdlib_module_names and top != "__main__")


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Those that an exception passed, without the code that Python writes for a dataclass or a named tuple."""
    return [x for x in traceback.extract_tb(error.__traceback__) if is_users(x.filename) and x.filename != "<string>"]


def explained(error: BaseException) -> str:
    """An exception from the user's code, with the last line of theirs that it passed."""
    frames = users_frames(error)
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first.
    return f"{place}{type(error).__name__}: {lines[-1] if 'TorchScript' in str(error) else lines[0]}"


def quoted_line(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}: `{text}`" if text else f"{file}:{line}:"
