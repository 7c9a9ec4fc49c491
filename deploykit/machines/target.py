"""What a target file may say."""

from typing import Annotated, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, NonNegativeInt, model_validator

from deploykit.errors import DeploykitError, suggestion
from deploykit.machines.cores import CORES, Core, nearest_core
from deploykit.machines.isa import ISAS, Architecture, Isa
from deploykit.machines.systems import Port, System, system_of

Bytes = Annotated[ByteSize, Field(gt=0)]


class Target(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    description: str = ""
    triple: str
    cpu: str = Field(pattern=r"^[a-z0-9.-]+$")  # LLVM's name for the core to schedule for
    isa: str
    # The library also holds integer kernels for these, and takes the last one that the CPU has.
    faster_isas: tuple[str, ...] = ()
    emulator: str = Field("max", pattern=r"^[\w.,=-]+$")  # qemu's name for the core, and any options
    cores: tuple[NonNegativeInt, ...] = ()  # the big cores, where a board has little ones too
    npu: str | None = None  # the platform, as Rockchip's toolkit names it
    flash: Bytes | None = None  # what the library's weights and code may take
    ram: Bytes | None = None  # what its workspace, state and stack may take
    core: str | None = None  # the model of its speed, where that is not the nearest to `cpu`
    wait_states: int = Field(0, ge=0, le=1000, strict=True)  # of each read of flash
    megahertz: float | None = Field(None, gt=0, le=100_000)  # the clock that estimates of time assume
    fixed_point: bool = False  # compute as a core with no FPU does, whatever this one has

    @property
    def instructions(self) -> Isa:
        isa = ISAS[self.isa].tuned_for(self.cpu)
        return isa.in_fixed_point() if self.fixed_point else isa

    @property
    def all_instructions(self) -> tuple[Isa, ...]:
        return self.instructions, *(ISAS[name] for name in self.faster_isas if not self.fixed_point)

    def with_isa(self, isa: Isa) -> Self:
        return self.model_copy(update={"isa": isa.name, "cpu": isa.cpu, "faster_isas": ()})

    @property
    def core_model(self) -> Core:
        core = CORES[self.core] if self.core else nearest_core(self.cpu) or nearest_core(self.instructions.cpu)
        if not core:
            raise DeploykitError(f"there is no model of a core for isa {self.isa!r}. Name one as `core`.")
        return core.with_wait_states(self.wait_states)

    @property
    def architecture(self) -> Architecture:
        return self.port.architecture

    @property
    def system(self) -> System:
        return system_of(self.triple)

    @property
    def port(self) -> Port:
        return self.system.ports[self.triple]

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        fitting = self.port.isas or [name for name, isa in ISAS.items() if isa.architecture == self.architecture]
        if self.isa not in fitting:
            raise ValueError(f"{self.triple} has no isa {self.isa!r}. {suggestion(self.isa, fitting)}")
        faster = fitting[: fitting.index(self.isa)] if self.instructions.cpu_flags else []
        for name in self.faster_isas:
            if name not in faster or self.faster_isas.count(name) > 1:
                choices = f"These may be named, once each: {', '.join(faster)}." if faster else "Leave the key out."
                raise ValueError(f"`faster_isas`: {name!r} cannot go with isa {self.isa!r}. {choices}")
        if self.architecture.tuning is None and self.cpu != (only := self.instructions.cpu):
            raise ValueError(f"isa {self.isa!r} goes with cpu {only!r}. Set that, or leave `cpu` out.")
        cores = [name for name, core in CORES.items() if self.architecture.name in core.architectures]
        if self.core is not None and self.core not in cores:
            raise ValueError(f"{self.triple} has no core {self.core!r}. {suggestion(self.core, cores)}")
        if self.wait_states and not self.core_model.flash_line:
            raise ValueError("`wait_states` is for a microcontroller's flash. Leave the key out.")
        return self
