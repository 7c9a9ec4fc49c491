"""The float functions that kernels call, for systems whose own are missing, costly, or differ between toolchains."""

import re
from pathlib import Path

_FOLDER = Path(__file__).parent
HEADERS = _FOLDER / "include"  # for a system whose C library zig lacks
_OF_FLOATS = "(fma|sqrt|floor|ceil|rint|trunc|fmod|sin|cos|sincos|tan|asin|acos|sinh|cosh)f"
_OF_DOUBLES = "sqrt|fmod|exp|log|pow|sin|cos|tanh"  # with rounding, all that ONNX Runtime has for float64
# Those of conversions.c, with the helpers of Arm and of RISC-V that each replaces.
_CONVERSIONS = {
    "float_of_int64": "__aeabi_l2f|__floatdisf",
    "float_of_uint64": "__aeabi_ul2f|__floatundisf",
    "int64_of_float": "__aeabi_f2lz|__fixsfdi",
    "uint64_of_float": "__aeabi_f2ulz|__fixunssfdi",
}
_FILES = {"libm.c": _OF_FLOATS, "doubles.c": _OF_DOUBLES, "conversions.c": "|".join(_CONVERSIONS)}


def redirected(assembly: str, prefix: str = "") -> str:
    """With its calls going to the files here. `prefix` is what the object format puts before each name."""
    for own, helpers in _CONVERSIONS.items():
        assembly = re.sub(rf"(?<=\t)({helpers})\b", f"deploykit_{own}", assembly)
    return re.sub(rf"(?<=\t){prefix}({_OF_FLOATS}|{_OF_DOUBLES})\b", rf"{prefix}deploykit_\1", assembly)


def sources_for(kernels: str) -> dict[str, str]:
    called = (file for file, names in _FILES.items() if re.search(rf"deploykit_({names})\b", kernels))
    return {file: (_FOLDER / file).read_text(encoding="utf-8") for file in called}
