"""Turn a recipe file, or a model and some flags, into a `Recipe` whose paths are absolute."""

import re
from pathlib import Path
from typing import Any

from deploykit.errors import DeploykitError
from deploykit.recipe.decoding import ARRAYS, PARTS
from deploykit.recipe.defaults import RECIPE
from deploykit.recipe.schema import Recipe, validated
from deploykit.recipe.stages import STAGE_LISTS, TRANSFORMER_SUFFIXES, as_tables
from deploykit.recipe.text import FILES
from deploykit.toml_files import read_toml

PYTORCH_SUFFIXES = {".py", ".pt", ".pth", ".pt2", ".ptl", ".jit", ".ts", ".torchscript"}
PYTORCH_SUFFIXES |= {".ckpt", ".safetensors", ".bin", ".tar"}
_MEMBER = re.compile(r"(.+):(\w+(?:\.\w+)*)", re.DOTALL)


def load_recipe(path: str | Path, **overrides: Any) -> Recipe:
    """Overrides add to the file's tables and replace its other keys. Their paths are relative to the current folder."""
    path = Path(path)
    keys = _resolved(_read(path), path.absolute().parent)
    return validated(_merged(keys, _resolved(overrides, Path.cwd())), path)


def find_recipe(source: str | Path | None, **overrides: Any) -> Recipe:
    """The recipe for a command's SOURCE: a recipe, a folder that holds one, a model, or None for ./deploy.toml."""
    if source is None and not RECIPE.exists():
        raise DeploykitError(
            f"there is no {RECIPE} here. Name a recipe or a model, or write a first recipe with "
            f"`deploykit inspect model.onnx --recipe {RECIPE}`."
        )
    path = Path(source or RECIPE)
    if path.is_dir() and (path / RECIPE).exists():
        path /= RECIPE
    if path.suffix.lower() == ".toml":
        return load_recipe(path, **overrides)
    return validated(_merged({}, _resolved({"model": str(path), **overrides}, Path.cwd())))


def split_source(source: str) -> tuple[Path, list[str]]:
    """The file and the names in it: net.py:Class.step gives net.py and ["Class", "step"]."""
    parts = _MEMBER.fullmatch(source)
    return (Path(parts[1]), parts[2].split(".")) if parts and not Path(source).exists() else (Path(source), [])


def names_a_module(source: str) -> bool:
    """Whether it is `package.module:Class`, as opposed to a file such as `net.py:Class`."""
    path, names = split_source(source)
    is_file = path.suffix.lower() in {*PYTORCH_SUFFIXES, *TRANSFORMER_SUFFIXES, ".onnx"}
    return bool(names) and not is_file and all(part.isidentifier() for part in str(path).split("."))


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DeploykitError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Give a recipe.")
    return read_toml(path)


def _resolved(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Values of a wrong type pass through, for the schema to refuse."""

    def is_path(table: str, key: str, value: str | Path) -> bool:
        if key in ("model", *PARTS) and names_a_module(str(value)):
            return False
        if table == "initial" or (table == "decode" and key in ARRAYS):
            return str(value).lower().endswith(".npy")
        if table == "text":
            return key in FILES
        if table == "decode":
            return key in PARTS and not str(value).isidentifier()  # a bare name is a method of the encoder
        return table == "data" or (not table and key in ("model", "weights", "example"))

    def resolved(table: str, key: str, value: Any) -> Any:
        if key in STAGE_LISTS and not table:
            return [_resolved(stage, folder) for stage in as_tables(value)]
        if isinstance(value, dict) and not table:
            return {inner: resolved(key, inner, item) for inner, item in value.items()}
        if isinstance(value, str | Path) and value and is_path(table, key, value):
            return str(folder / Path(value).expanduser())
        return value

    return {key: resolved("", key, value) for key, value in keys.items() if value is not None}


def _merged(keys: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(keys)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(keys.get(key), dict)
        merged[key] = _merged(keys[key], value) if both_tables else value
    return merged
