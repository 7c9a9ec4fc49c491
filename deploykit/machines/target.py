"""What a target file may say."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from deploykit.errors import suggestion
from deploykit.machines.isa import ISAS, Isa

# LLVM's triple -> the architecture, as `uname -m` names it.
TRIPLES = {
    "x86_64-linux-gnu": "x86_64",
    "aarch64-linux-gnu": "aarch64",
    "aarch64-linux-android": "aarch64",
    "armv7-linux-gnueabihf": "armv7l",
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
    def instructions(self) -> Isa:
        return ISAS[self.isa]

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
        fitting = [name for name, isa in ISAS.items() if isa.architecture.name == self.arch]
        if self.isa not in fitting:
            raise ValueError(f"{self.triple} has no isa {self.isa!r}. {suggestion(self.isa, fitting)}")
        # A named x86 core would let LLVM use instructions that the library does not check for.
        if self.arch == "x86_64" and self.cpu != ISAS[self.isa].cpu:
            raise ValueError(f"isa {self.isa!r} goes with cpu {ISAS[self.isa].cpu!r}. Set that, or leave `cpu` out.")
        return self
