"""What a target file may say."""

from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from deploykit.errors import suggestion

# LLVM's triple -> the architecture, as `uname -m` names it.
TRIPLES = {
    "x86_64-linux-gnu": "x86_64",
    "aarch64-linux-gnu": "aarch64",
    "aarch64-linux-android": "aarch64",
    "armv7-linux-gnueabihf": "armv7l",
}


@dataclass(frozen=True)
class Isa:
    arch: str
    cpu: str  # the core to schedule for when nothing more is known
    flags: str  # what /proc/cpuinfo lists on a CPU that has it


_V3 = "avx2 fma f16c bmi1 bmi2 abm movbe"
# Within an architecture, the best comes first.
ISAS = {
    "avx512-vnni": Isa("x86_64", "x86-64-v4", f"{_V3} avx512f avx512cd avx512bw avx512dq avx512vl avx512_vnni"),
    "avx-vnni": Isa("x86_64", "x86-64-v3", f"{_V3} avx_vnni"),
    "avx2": Isa("x86_64", "x86-64-v3", _V3),
    "neon-dot": Isa("aarch64", "cortex-a76", "asimd asimdhp asimddp"),
    "neon": Isa("aarch64", "cortex-a53", "asimd"),
    "armv7-neon": Isa("armv7l", "cortex-a7", "neon vfpv4 idiva"),
}


class Target(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    description: str = ""
    triple: str
    cpu: str = Field(pattern=r"^[a-z0-9.-]+$")  # LLVM's name for the core to schedule for
    isa: str
    emulator: str = Field("max", pattern=r"^[\w.-]+$")  # qemu's name for the core
    cores: tuple[NonNegativeInt, ...] = ()  # the big cores, where a board has little ones too
    npu: str | None = None  # the platform, as Rockchip's toolkit names it

    @property
    def arch(self) -> str:
        return TRIPLES[self.triple]

    @property
    def android(self) -> bool:
        return self.triple.endswith("android")

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        if self.triple not in TRIPLES:
            raise ValueError(f"unknown triple {self.triple!r}. {suggestion(self.triple, TRIPLES)}")
        fitting = [name for name, isa in ISAS.items() if isa.arch == self.arch]
        if self.isa not in fitting:
            raise ValueError(f"{self.triple} has no isa {self.isa!r}. {suggestion(self.isa, fitting)}")
        # A named x86 core would let LLVM use instructions that the library does not check for.
        if self.arch == "x86_64" and self.cpu != ISAS[self.isa].cpu:
            raise ValueError(f"isa {self.isa!r} goes with cpu {ISAS[self.isa].cpu!r}. Set that, or leave `cpu` out.")
        return self
