"""Tell the user's code from PyTorch's and ours, so that a message names their line."""

import linecache
import sysconfig
import traceback
from functools import cache
from pathlib import Path

import numpy as np
import torch

_LIBRARIES = (Path(torch.__file__).parent, Path(np.__file__).parent, Path(__file__).parents[2])
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@cache
def is_users(file: str) -> bool:
    """Any other package that the model calls counts as theirs."""
    path = Path(file)
    is_standard = path.is_relative_to(_STANDARD_LIBRARY) and not {"site-packages", "dist-packages"} & set(path.parts)
    is_generated = file.startswith(("<frozen", "<eval_with_key>"))
    return not (is_standard or is_generated or any(map(path.is_relative_to, _LIBRARIES)))


def explained(error: BaseException) -> str:
    """An exception from the user's code, with the last line of theirs that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first.
    return f"{place}{type(error).__name__}: {lines[-1] if 'TorchScript' in str(error) else lines[0]}"


def quoted_line(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}: `{text}`" if text else f"{file}:{line}:"
