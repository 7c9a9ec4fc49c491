"""python -m tests.random_modules --count 1000: exits 1 if any module comes out wrong."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from deploykit import DeploykitError
from tests.random_modules.checking import Wrong, check
from tests.random_modules.generator import Writer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("seeds", nargs="*", type=int, help="these, in place of a count")
parser.add_argument("--start", type=int, default=0)
parser.add_argument("--count", type=int, default=100)
parser.add_argument(
    "--capture-only", action="store_true", help="run the captured graph in ONNX Runtime, which is quicker"
)
parser.add_argument("--small", action="store_true", help="modules of one or two variables, which are quicker")
parser.add_argument("--show", action="store_true", help="only print the modules")
options, outcomes = parser.parse_args(), Counter()
for seed in options.seeds or range(options.start, options.start + options.count):
    if options.show:
        print(Writer(seed, options.small).source())
        continue
    with tempfile.TemporaryDirectory() as folder:
        try:
            check(seed, Path(folder), compiles=not options.capture_only, small=options.small)
            outcomes["right"] += 1
        except (Wrong, DeploykitError) as error:
            outcomes[outcome := "wrong" if isinstance(error, Wrong) else "refused"] += 1
            print(seed, Writer(seed).form, f"{outcome}: {error}".replace(folder, ""), flush=True)
print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
sys.exit(bool(outcomes["wrong"]))
