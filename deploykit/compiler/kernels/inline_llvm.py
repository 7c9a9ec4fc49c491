"""Functions in LLVM's own language, for what TIR cannot say. `tir.call_llvm` inlines them."""

from typing import NamedTuple


class InlineFunction(NamedTuple):
    name: str
    definition: str


# Empty assembly, which keeps LLVM from unrolling the loop around it.
UNROLLING_BARRIER = InlineFunction(
    "keep_rolled",
    """
        define i32 @keep_rolled() {
            call void asm sideeffect "", ""() memory(inaccessiblemem: readwrite) nounwind willreturn
            ret i32 0
        }""",
)


def constant_load(bits: int) -> InlineFunction:
    """Four int32 of those bits, by a load that LLVM can neither share nor move out of its loop."""
    name = f"addend_{bits:x}"
    definition = f"""
        @{name}_data = private constant <4 x i32> splat (i32 {bits}), align 16
        define <4 x i32> @{name}() {{
            %value = load volatile <4 x i32>, ptr @{name}_data, align 16
            ret <4 x i32> %value
        }}"""
    return InlineFunction(name, definition)
