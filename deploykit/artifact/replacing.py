"""Whether compiling again may replace a folder: only if nothing of the user's would be lost with it."""

import re
from pathlib import Path

from deploykit.artifact import binding
from deploykit.artifact.manifest import FILE, VERIFY_FOLDER, recorded_name
from deploykit.errors import DeploykitError
from deploykit.support.files import file_hash

_LITTER = re.compile(r"(.*/)?(\.DS_Store|Thumbs\.db|__pycache__/.*)")
# For files whose hashes are not known: a damaged manifest has none, and the first release's has none under verify/.
_USUAL_PATHS = r"""(?x) (include|lib|bin|python|js)/(.*/)?(lib)?NAME[^/]* | js/package\.json | example/main\.c
    | self-test/(calls|results)\.bin | (js/)?NOTICES\.txt
    | verify/(kept\.json | (fp32|quantized)\.onnx | (samples|results)/\d+\.npz | npu/region\d+\.(onnx|npz))"""


def is_replaceable(folder: Path) -> bool:
    """Whether this is an artifact. A file that the user has added or edited is an error, which names it."""
    if (name := recorded_name(folder)) is None:
        return False
    try:
        manifest = binding.read_manifest(folder)
    except binding.ModelError:
        manifest = {}
    hashes = manifest.get("files", {}) | manifest.get("verify_files", {})
    usual = re.compile(_USUAL_PATHS.replace("NAME", name))

    for path in folder.rglob("*"):
        file = path.relative_to(folder).as_posix()
        if (path.is_dir() and not path.is_symlink()) or file == FILE or _LITTER.fullmatch(file):
            continue
        for_verify = file.startswith(f"{VERIFY_FOLDER}/")
        if file in hashes and not path.is_symlink():
            if file_hash(path) != hashes[file] and (for_verify or _is_text(path)):
                raise _would_be_lost(f"{path} has been edited since deploykit made it")
        elif ("verify_files" if for_verify else "files") in manifest or not usual.fullmatch(file):
            raise _would_be_lost(f"deploykit did not make {path}")
    return True


def _is_text(path: Path) -> bool:
    """A changed library or program is damaged rather than edited, and compiling again is the cure."""
    data = path.read_bytes()
    return bool(data) and b"\0" not in data


def _would_be_lost(what: str) -> DeploykitError:
    return DeploykitError(f"{what}, and it would be lost. Move or delete it, or choose another output path.")
