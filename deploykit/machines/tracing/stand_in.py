"""What is traced in place of code that qemu cannot run."""

from deploykit.machines.isa.wasm import WASM32
from deploykit.machines.isa.x86 import X86_64
from deploykit.machines.systems.windows import WINDOWS
from deploykit.machines.target import Target
from deploykit.machines.target_files import find_target


def stand_in(target: Target) -> Target | None:
    """Windows has the same kernels as Linux. Those of AVX-512, VNNI and WebAssembly are most like AVX2's."""
    lacks_qemu = target.system is WINDOWS or not target.instructions.emulated
    if target.architecture == WASM32 or (target.architecture == X86_64 and lacks_qemu):
        return find_target("x86-64-v3").model_copy(update={"fixed_point": target.fixed_point})
    return None
