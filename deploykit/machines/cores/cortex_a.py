"""Arm's application cores.

Sources:
    [insn]   github.com/ocxtal/insn_bench_aarch64, results/: latencies and rates measured on chips
    [llvm]   LLVM 19's scheduling models, as `llvm-mca -instruction-tables` prints them: which pipes, and divisions
    [ncnn]   github.com/Tencent/ncnn, docs/developer-guide/arm-a53-a55-dual-issue.md
    [bus]    github.com/EntityFX/anybench, results/: busspeed and memspeed on boards
    [sbc]    github.com/ThomasKaiser/sbc-bench, results/reviews/: clocks, and memchr from main memory
    [gcc]    gcc/config/arm/cortex-a7.md
`queue` and `exposed` are in no source. They are those of a Zen 3, scaled to the core.
"""

from dataclasses import replace

from deploykit.machines.cores.base import Cache, Core, Cost, Op

_BOTH = ("aarch64", "armv7l")

# [insn] and [llvm] for the Neoverse N1, which is this core with other caches. [bus] and [sbc] on a Rock 5B.
A76 = Core(
    name="cortex-a76",
    architectures=_BOTH,
    stands_for=("cortex-a77", "cortex-a78", "neoverse-n1"),
    megahertz=2400,
    width=4,
    window=128,
    queue=32,
    costs={
        Op.INTEGER: Cost("stm"),
        Op.MULTIPLY: Cost("m", 4, busy=3, forwarded=3),
        Op.DIVIDE: Cost("m", 12, busy=8),
        Op.BRANCH: Cost("b"),
        Op.LOAD: Cost("lk", 4, piece=16),
        Op.VECTOR_LOAD: Cost("lk", 5, piece=16),
        Op.VECTOR_STORE: Cost("lk", 2, busy=2, piece=16),
        Op.LOGIC: Cost("wv", 2),
        Op.SHIFT: Cost("w", 2, forwarded=1),
        Op.TRANSFER: Cost("w", 3),
        Op.PRODUCT: Cost("v", 4, piece=8, forwarded=1),
        Op.LONG_PRODUCT: Cost("v", 4, forwarded=1),
        Op.DOT: Cost("wv", 3, forwarded=1),
        Op.FLOAT_ADD: Cost("wv", 2),
        Op.FLOAT_MULTIPLY: Cost("wv", 3),
        Op.FMA: Cost("wv", 4, forwarded=2),
        Op.CONVERT: Cost("v", 4, piece=8),
        Op.FLOAT_DIVIDE: Cost("v", 10, busy=7),
    },
    caches=(Cache(64 << 10, 20), Cache(512 << 10, 12), Cache(3 << 20, 6)),
    code_cache=Cache(64 << 10, 8),
    exposed=0.25,
)
# [insn] on an NXP LX2160A, and [llvm] for the Cortex-A57. [bus] and [sbc] on a Raspberry Pi 4.
A72 = Core(
    name="cortex-a72",
    architectures=_BOTH,
    stands_for=("cortex-a15", "cortex-a17", "cortex-a57", "cortex-a73", "cortex-a75"),
    megahertz=1800,
    width=3,
    window=128,
    queue=16,
    costs={
        Op.INTEGER: Cost("st"),
        Op.MULTIPLY: Cost("m", 5, busy=3),
        Op.DIVIDE: Cost("m", 12, busy=12),
        Op.BRANCH: Cost("b"),
        Op.LOAD: Cost("l", 4, piece=16),
        Op.STORE: Cost("k", piece=8),
        Op.VECTOR_LOAD: Cost("l", 5, piece=16),
        Op.LOGIC: Cost("wv", 3),
        Op.SHIFT: Cost("w", 3, forwarded=1),
        Op.TRANSFER: Cost("l", 7),
        Op.PRODUCT: Cost("v", 4, piece=8, forwarded=1),
        Op.LONG_PRODUCT: Cost("v", 4, forwarded=1),
        Op.FLOAT_ADD: Cost("wv", 4, piece=8),
        Op.FMA: Cost("wv", 7, piece=8, forwarded=3),
        Op.CONVERT: Cost("v", 3, piece=8),
        Op.FLOAT_DIVIDE: Cost("v", 11, busy=9, piece=8),
    },
    caches=(Cache(32 << 10, 7), Cache(1 << 20, 2.5)),
    code_cache=Cache(48 << 10, 4),
    exposed=0.25,
)
# [insn] on a Raspberry Pi 3. A vector load takes the place of arithmetic [ncnn]. [bus] on an RK3528.
A53 = Core(
    name="cortex-a53",
    architectures=_BOTH,
    stands_for=("cortex-a35",),
    megahertz=1500,
    width=2,
    costs={
        Op.INTEGER: Cost("st"),
        Op.MULTIPLY: Cost("t", 4, busy=2, forwarded=2),
        Op.DIVIDE: Cost("t", 8, busy=8),
        Op.BRANCH: Cost("b"),
        Op.LOAD: Cost("l", 3, piece=8),
        Op.STORE: Cost("l", piece=16),
        Op.VECTOR_LOAD: Cost("v", 3, piece=8),
        Op.LOGIC: Cost("v", 2),
        Op.TRANSFER: Cost("v", 3),
        Op.PRODUCT: Cost("v", 4, forwarded=1),
        Op.FLOAT_ADD: Cost("v", 4),
        Op.FMA: Cost("v", 8, forwarded=4),
        Op.FLOAT_DIVIDE: Cost("d", 13, busy=10, piece=8),
    },
    caches=(Cache(32 << 10, 5), Cache(512 << 10, 1.6)),
    code_cache=Cache(32 << 10, 3),
    exposed=0.4,
)
# [llvm]. A narrow load and an insert pair with arithmetic [ncnn].
# The RK3568 has no second cache, and a third of 512 kB. Its rates are taken to be the A53's.
A55 = replace(
    A53,
    name="cortex-a55",
    stands_for=("cortex-a510", "cortex-a520"),
    megahertz=1800,
    costs={
        **A53.costs,
        Op.NARROW_LOAD: Cost("l", 3),
        Op.INSERT: Cost("i", 3),
        Op.FMA: Cost("v", 4),
        Op.FLOAT_DIVIDE: Cost("d", 13, busy=10),
    },
)
# [gcc]. Its vector unit is 64 bits wide, and multiplies 32 at a time. The caches are taken to be the A53's, but slower.
A7 = Core(
    name="cortex-a7",
    architectures=("armv7l",),
    megahertz=1000,
    costs={
        Op.INTEGER: Cost("s"),
        Op.MULTIPLY: Cost("s", 2, forwarded=1),
        Op.DIVIDE: Cost("s", 5, busy=5),
        Op.BRANCH: Cost("b"),
        Op.LOAD: Cost("s", 2, piece=8),
        Op.FLOAT_ADD: Cost("s", 4, piece=8),
        Op.FLOAT_MULTIPLY: Cost("s", 4, piece=4),
        Op.LONG_PRODUCT: Cost("s", 4, busy=2, forwarded=2),
        Op.FMA: Cost("s", 8, piece=4, forwarded=4),
        Op.FLOAT_DIVIDE: Cost("d", 16, busy=14),
    },
    caches=(Cache(32 << 10, 3), Cache(256 << 10, 1)),
    code_cache=Cache(32 << 10, 2),
    exposed=0.5,
)
# [insn] and its notes on the Firestorm core. [bus] on an M1.
M1 = Core(
    name="apple-m1",
    architectures=("aarch64",),
    stands_for=("apple-a9", "apple-a14", "apple-m2", "apple-m3", "apple-m4"),
    megahertz=3200,
    width=8,
    window=600,
    queue=128,
    costs={
        Op.INTEGER: Cost("abcdef"),
        Op.MULTIPLY: Cost("ef", 3),
        Op.DIVIDE: Cost("e", 8, busy=2),
        Op.LOAD: Cost("lkj", 3, piece=16),
        Op.STORE: Cost("ij", piece=16),
        Op.VECTOR_LOAD: Cost("lkj", 5, piece=16),
        Op.LOGIC: Cost("wxyv", 2),
        Op.TRANSFER: Cost("wx", 6),
        Op.PRODUCT: Cost("wxyv", 3),
        Op.FLOAT_ADD: Cost("wxyv", 3),
        Op.FLOAT_MULTIPLY: Cost("wxyv", 4),
        Op.FLOAT_DIVIDE: Cost("v", 8),
    },
    caches=(Cache(128 << 10, 24), Cache(12 << 20, 16)),
    code_cache=Cache(192 << 10, 12),
    exposed=0.25,
)

CORES = (A76, A72, A55, A53, A7, M1)
