"""Time a program without its core: qemu logs what it executes, and a model of the core's pipeline replays that."""

from deploykit.machines.tracing.pipeline import replay
from deploykit.machines.tracing.qemu_log import Trace, can_log, logging_to, read_log
from deploykit.machines.tracing.stand_in import stand_in

__all__ = ["Trace", "can_log", "logging_to", "read_log", "replay", "stand_in"]
