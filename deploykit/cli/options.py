"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Artifact = Annotated[Path | None, Argument(help="The artifact's folder. Default: the newest in build/.")]
Data = Annotated[
    Path | None,
    Option(help="A folder of samples, or one file. Default: the recipe's samples."),
]
Device = Annotated[
    str | None,
    Option(help="local, qemu, ssh://user@board or gdb://host:port. Default: this machine, under qemu if need be."),
]
MinSnr = Annotated[float | None, Option(metavar="DB", help="The least SNR of the worst output.")]
MinAgreement = Annotated[
    float | None, Option(metavar="SHARE", help="The least share of equal sequences or argmax labels, from 0 to 1.")
]
Metric = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="Your function(sample, results) that scores a sample; higher is better."),
]
MaxDrop = Annotated[float | None, Option(help="How far the metric's mean may fall.")]
MaxRam = Annotated[
    str | None,
    Option(metavar="SIZE", help="Fit the workspace, state and stack in this size, such as 32kB."),
]
MaxTime = Annotated[
    str | None,
    Option(metavar="TIME", help="Fail if a call takes longer, such as 8ms, or sound more of real time, such as 50%."),
]
KeepSamples = Annotated[
    bool, Option("--keep-samples", help="Copy some of your samples into the artifact, for verify and the self-test.")
]
Seconds = Annotated[float, Option(help="How long to time each side.")]
NpuInt16 = Annotated[bool, Option("--npu-int16", help="Also try int16 on the NPU. Rockchip does not list it.")]
NpuPlainOps = Annotated[
    bool, Option("--npu-plain-ops", help="Give the NPU plain operators, and none of its own LSTM or GRU layers.")
]
MaxSize = Annotated[
    str | None,
    Option(metavar="SIZE", help="Make the most accurate model whose library fits in this size, such as 120kB."),
]
