"""Find and read target files: the ones that ship, and the user's own."""

import subprocess
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deploykit.errors import DeploykitError, suggestion
from deploykit.machines.isa import ISAS
from deploykit.machines.local import native_keys
from deploykit.machines.target import Target
from deploykit.machines.zig import zig_folder
from deploykit.toml_files import read_toml

BUILTIN = Path(__file__).parent / "builtin"
_NATIVE = "native"
_KEYS_OF_AN_ISA = ("cpu", "emulator", "faster_isas")
_KEYS = {"base", *Target.model_fields} - {"name"}


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN.glob("*.toml"))


def find_target(name_or_path: str | Path) -> Target:
    """A target that ships, by its name in any letter case, or the user's own file."""
    name, path = str(name_or_path).strip().lower(), Path(name_or_path)
    if name in builtin_names():
        path = BUILTIN / f"{name}.toml"
    elif not path.is_file():
        if path.suffix.lower() == ".toml":
            raise DeploykitError(f"{path}: no such target file. Check the path.")
        raise DeploykitError(
            f"unknown target {str(name_or_path)!r}. {suggestion(name, builtin_names())} "
            "`deploykit targets` describes them, and a target file of your own works too."
        )
    keys = _read_keys(path)
    if isinstance(isa := keys.get("isa"), str):
        # An unknown isa is reported as such, and not as a missing cpu.
        keys.setdefault("cpu", ISAS[isa].cpu if isa in ISAS else "generic")
    try:
        target = Target(name=path.stem, **keys)
    except ValidationError as cause:
        error = cause.errors()[0]
        if not error["loc"]:
            raise DeploykitError(f"{path}: {error['ctx']['error']}") from cause
        raise DeploykitError(f"{path}: `{error['loc'][0]}`: {error['msg']}. See docs/targets.md.") from cause
    if path.parent != BUILTIN and target.cpu not in (target.instructions.cpu, "generic"):
        _check_cpu(target, path)
    return target


def _check_cpu(target: Target, path: Path) -> None:
    """TVM only logs a name that it does not know, and LLVM ends the process at an instruction that the core lacks."""
    family = [isa for isa in ISAS.values() if isa.architecture == target.architecture]
    source = "".join(f"#if {isa.core_condition}\n{isa.name}\n#endif\n" for isa in family)
    options = [f"--target={target.port.llvm_triple}", f"{target.architecture.cpu_flag}={target.cpu}"]
    command = [str(zig_folder() / "zig"), "clang", *options, "-E", "-P", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=False)
    if f"'{target.cpu}'" in done.stderr:
        raise DeploykitError(
            f"target {target.name}: LLVM knows no cpu {target.cpu!r} for {target.triple}. "
            f"Give a name such as {target.instructions.cpu}, or leave `cpu` out."
        )
    if target.isa not in (fitting := done.stdout.split()):
        bases = [name for name in builtin_names() if name != "host" and find_target(name).isa in fitting[:1]]
        own = f"For that core, take {bases[0]!r} as the `base`" if bases else "No target suits that core"
        raise DeploykitError(
            f"{path}: cpu {target.cpu!r} lacks the instructions of isa {target.isa!r}. "
            f"{own}. For another, correct `cpu` or leave it out."
        )


def _read_keys(path: Path) -> dict[str, Any]:
    """The file's keys, over those of its base."""
    keys = read_toml(path)
    for key, value in keys.items():
        if key not in _KEYS:
            raise DeploykitError(f"{path}: unknown key {key!r}. {suggestion(key, _KEYS)}")
        if key in ("base", "triple", "cpu", "isa", "core", "npu") and isinstance(value, str):
            keys[key] = value.strip().lower()
        if key == "faster_isas" and isinstance(value, list):
            keys[key] = [str(name).strip().lower() for name in value]
    base, bases = keys.pop("base", None), [*builtin_names(), _NATIVE]
    if base is None:
        if not {"triple", "isa"} <= keys.keys():
            raise DeploykitError(
                f'{path}: it has no `base`. Name the nearest of `deploykit targets`, as in base = "cortex-m4", '
                "or give both `triple` and `isa`."
            )
        return keys
    if base not in bases:
        raise DeploykitError(f"{path}: unknown base {base!r}. {suggestion(str(base), bases)}")
    inherited = native_keys() if base == _NATIVE else _read_keys(BUILTIN / f"{base}.toml")
    if keys.get("isa", inherited["isa"]) != inherited["isa"]:
        # They go with the base's instructions.
        inherited = {key: value for key, value in inherited.items() if key not in _KEYS_OF_AN_ISA}
    return inherited | keys
