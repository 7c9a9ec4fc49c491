"""Texts that were slow to make, kept on disk. The cache is optional: it may be missing, read-only or damaged."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from deploykit.errors import DeploykitError
from deploykit.support.files import atomic_file

FOLDER_VARIABLE = "DEPLOYKIT_KERNEL_CACHE"


def cached(key: str, make: Callable[[], str]) -> str:
    """An entry starts with its own name, and gzip's checksum covers it, so one that was changed is made again."""
    name = hashlib.sha256(key.encode()).hexdigest()
    folder = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("deploykit") / "kernels"
    path = Path(folder, f"{name}.gz")
    with suppress(OSError, EOFError, zlib.error):
        if (entry := gzip.decompress(path.read_bytes())).startswith(name.encode()):
            return entry[len(name) :].decode()
    text = make()
    with suppress(OSError, DeploykitError), atomic_file(path) as temporary:
        temporary.write_bytes(gzip.compress((name + text).encode(), compresslevel=1))
    return text
