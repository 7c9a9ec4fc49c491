"""python -m tests.warm_start COMMAND ..."""

import subprocess
import sys

from tests.warm_start import warm_environment

with warm_environment() as environment:
    sys.exit(subprocess.call(sys.argv[1:], env=environment))
