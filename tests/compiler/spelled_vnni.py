"""Run VNNI's kernels on a processor that lacks it. qemu has no VNNI, so each dot product is rewritten in the assembly.

All else stays as the compiler made it: the packing, the operands' order and the registers.
"""

import re

_DOT_PRODUCT = re.compile(r"^\t(?:\{vex\}\t)?vpdp(busd|wssd)\t(.+), %([xyz]mm)(\d+), %\w+?(\d+)$", re.MULTILINE)
_SAVED = (-192, -256, -320)  # offsets from the stack pointer, below the red zone


def without_vnni(assembly):
    return _DOT_PRODUCT.sub(_spelled_out, assembly)


def _spelled_out(found):
    """`vpdpbusd` adds four products of an unsigned and a signed byte to each sum, and `vpdpwssd` two of int16."""
    kind, signed, size = found[1], found[2], found[3]
    other, sums = (f"%{size}{found[group]}" for group in (4, 5))
    a, b, c = spare = [name for n in range(6) if (name := f"%{size}{n}") not in (signed, other, sums)][:3]
    source, broadcast, _ = signed.partition("{1to")
    lines = [f"{'vpbroadcastd' if broadcast else 'vmovups'} {source}, {a}"]
    if kind == "busd":
        lines += [f"vpsllw $8, {a}, {b}", f"vpsraw $8, {b}, {b}", f"vpsllw $8, {other}, {c}", f"vpsrlw $8, {c}, {c}"]
        lines += [f"vpmaddwd {b}, {c}, {b}", f"vpsraw $8, {a}, {a}", f"vpsrlw $8, {other}, {c}"]
        lines += [f"vpmaddwd {a}, {c}, {a}", f"vpaddd {a}, {b}, {a}"]
    else:
        lines += [f"vpmaddwd {a}, {other}, {a}"]
    saves = [f"vmovups {name}, {offset}(%rsp)" for name, offset in zip(spare, _SAVED, strict=True)]
    restores = [f"vmovups {offset}(%rsp), {name}" for name, offset in zip(spare, _SAVED, strict=True)]
    return "\n".join(f"\t{line}" for line in (*saves, *lines, f"vpaddd {a}, {sums}, {sums}", *restores))
