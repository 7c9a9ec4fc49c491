"""Check many random networks: `python -m tests.random_graphs --count 3000`. It exits with 1 if any is wrong."""

import argparse
import itertools
import sys

import pytest

from tests.compiler.running import INSTRUCTION_SETS, runnable
from tests.random_graphs.checking import check, check_exports

SEEDS_AT_A_TIME = 6


def runs_here(isa):
    try:
        return bool(runnable(INSTRUCTION_SETS[isa]))
    except pytest.skip.Exception as cause:
        print(f"skipping {isa}: {cause}")
        return False


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=3000)
parser.add_argument("--isa", choices=INSTRUCTION_SETS, action="append", help="by default, each that runs here")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--export-only", action="store_true", help="run the exported graphs in ONNX Runtime, uncompiled")
arguments = parser.parse_args()

end, wrong = arguments.first + arguments.count, 0
isas = ["export"] if arguments.export_only else list(filter(runs_here, arguments.isa or INSTRUCTION_SETS))
for start, isa in zip(range(arguments.first, end, SEEDS_AT_A_TIME), itertools.cycle(isas or sys.exit(2)), strict=False):
    seeds = range(start, min(start + SEEDS_AT_A_TIME, end))
    problems = check_exports(seeds) if arguments.export_only else check(seeds, INSTRUCTION_SETS[isa], arguments.threads)
    wrong += len(problems)
    for problem in problems:
        print(f"{isa}: {problem}")
    print(f"{seeds.stop - arguments.first} checked, {wrong} wrong", flush=True)
sys.exit(bool(wrong))
