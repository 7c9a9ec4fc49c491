"""x86-64: AVX2 and AVX-512, each with and without the VNNI dot product."""

from deploykit.machines.isa.base import PEAK_VECTORS, Architecture, CpuCheck, Isa, PeakLoops, for_each
from deploykit.machines.isa.dots import SparseDots
from deploykit.machines.isa.x86_dots import (
    BytesDot,
    OffsetDot,
    OffsetVnniDot,
    PairsDot,
    ShortBytesDot,
    SignsDot,
    VnniDot,
    look_up,
)

X86_64 = Architecture(
    name="x86_64",
    aliases=("amd64",),
    elf_machine=62,
    index_type="int64",
    swap_float_mode=r"""
    uint32_t old, new = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(old) : "m"(new) : "memory");
    return old;""",
    float_mode=0x9FC0,
    spin_hint="pause",
    cpu_flag="-march",
    stack_uses={
        r"\tpushq\t": lambda found: 8,
        r"\t(?:subq\t\$|andq\t\$-)(\d+), %rsp": lambda found: int(found[1]),
        r"\tmovl\t\$(\d+), %eax\n\tcallq\t___chkstk_ms": lambda found: int(found[1]),
    },
    hidden_stack=8 + 128,  # the return address and the red zone
)


def _cpuid_check(beyond_avx2: str) -> CpuCheck:
    """`beyond_avx2` ends the function, and finds leaf 7 in a to d. cpuid takes microseconds in a virtual machine."""
    body = f"""
#define HAS(bits, wanted) (((bits) & (wanted)) == (wanted))
    unsigned a, b, c, d, saved_registers;
    if (__get_cpuid_max(0, 0) < 7) return 0;
    __cpuid(1, a, b, c, d);
    if (!HAS(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return 0;
    __cpuid(0x80000001, a, b, c, d);
    if (!HAS(c, bit_LZCNT)) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
    __cpuid_count(7, 0, a, b, c, d);
    if (!HAS(b, bit_AVX2 | bit_BMI | bit_BMI2) || !HAS(saved_registers, 0x06)) return 0;
    {beyond_avx2.strip()}
#undef HAS"""
    return CpuCheck(body, headers=("cpuid.h",), slow=True)


def _peak_loops(register: str, vector_bytes: int, int8: str) -> PeakLoops:
    """In the text, @ stands for the registers' prefix. Registers 14 and 15 are the operands."""

    def loop(body: str) -> str:
        return f"vzeroall\n1:\n{body}dec %0\njnz 1b\nvzeroupper".replace("@", f"%%{register}")

    return PeakLoops(
        vector_bytes,
        fp32=loop(for_each(r"vfmadd231ps @14, @15, @\i")),
        int8=loop(for_each(int8)),
        load=loop(for_each(rf"vmovaps \i*{vector_bytes}(%1), @\i") + f"add ${PEAK_VECTORS * vector_bytes}, %1\n"),
        clobbers=tuple(f"xmm{number}" for number in range(16)),
    )


_AVX2_FEATURES = ("+avx2", "+fma", "+f16c")
_AVX2_FLAGS = ("avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe")
_AVX512_FEATURES = (*_AVX2_FEATURES, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl")
_AVX512_FLAGS = (*_AVX2_FLAGS, "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl")
_HAS_AVX512 = """HAS(b, bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
           HAS(saved_registers, 0xe0)"""
_SHORT_SUMS_LOOP = "vpmaddubsw @14, @15, @12\nvpaddw @12, @\\i, @\\i"
# LLVM would regroup the integer additions into trees, whose branches do not fit in registers.
_SUMS_IN_ORDER = ("-x86-machine-combiner:bool=0",)
_SPARSE = SparseDots(SignsDot(sums=8), PairsDot(sums=8), OffsetDot(sums=8))
_SPARSE_VNNI = _SPARSE._replace(dot=OffsetVnniDot(sums=8), for_seven_bits=OffsetVnniDot(sums=8))

AVX512_VNNI = Isa(
    name="avx512-vnni",
    architecture=X86_64,
    cpu="x86-64-v4",
    features=(*_AVX512_FEATURES, "+avx512vnni"),
    cpu_flags=(*_AVX512_FLAGS, "avx512_vnni"),
    cpu_check=_cpuid_check(f"return {_HAS_AVX512} && HAS(c, bit_AVX512VNNI);"),
    emulated=False,
    peak_loops=_peak_loops("zmm", 64, r"vpdpbusd @14, @15, @\i"),
    lanes=16,
    dot=VnniDot(sums=25),
    sparse_dots=_SPARSE_VNNI._replace(look_up=look_up),
    staged_units=64,
    float_sums=25,
)
AVX_VNNI = Isa(
    name="avx-vnni",
    architecture=X86_64,
    cpu="x86-64-v3",
    features=(*_AVX2_FEATURES, "+avxvnni"),
    cpu_flags=(*_AVX2_FLAGS, "avx_vnni"),
    cpu_check=_cpuid_check("""
    if (a < 1) return 0;
    __cpuid_count(7, 1, a, b, c, d);
    return HAS(a, bit_AVXVNNI);"""),
    emulated=False,
    peak_loops=_peak_loops("ymm", 32, r"%{vex%} vpdpbusd @14, @15, @\i"),
    lanes=8,
    dot=VnniDot(sums=12),
    sparse_dots=_SPARSE_VNNI,
    staged_units=64,
    float_sums=12,
    halves_tile=(6, 2),
)
AVX512 = Isa(
    name="avx512",
    architecture=X86_64,
    cpu="x86-64-v4",
    features=_AVX512_FEATURES,
    llvm_options=_SUMS_IN_ORDER,
    cpu_flags=_AVX512_FLAGS,
    cpu_check=_cpuid_check(f"return {_HAS_AVX512};"),
    emulated=False,
    peak_loops=_peak_loops("zmm", 64, _SHORT_SUMS_LOOP),
    lanes=16,
    dot=BytesDot(sums=20),
    wide_dot=PairsDot(sums=20),
    short_dot=ShortBytesDot(sums=12),
    sparse_dots=_SPARSE._replace(look_up=look_up),
    staged_units=64,
    float_sums=25,
)
AVX2 = Isa(
    name="avx2",
    architecture=X86_64,
    cpu="x86-64-v3",
    features=_AVX2_FEATURES,
    llvm_options=_SUMS_IN_ORDER,
    cpu_flags=_AVX2_FLAGS,
    cpu_check=_cpuid_check("return 1;"),
    peak_loops=_peak_loops("ymm", 32, _SHORT_SUMS_LOOP),
    lanes=8,
    dot=BytesDot(sums=9),
    wide_dot=PairsDot(sums=10, tall_tile=(6, 2)),
    short_dot=ShortBytesDot(sums=9),
    sparse_dots=_SPARSE,
    staged_units=64,
    float_sums=12,
    halves_tile=(6, 2),
)

ISAS = (AVX512_VNNI, AVX_VNNI, AVX512, AVX2)
