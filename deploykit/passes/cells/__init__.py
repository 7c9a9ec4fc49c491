"""Turn cells written as plain operators, and the loops around them, into standard LSTM, GRU and RNN nodes.

Every rewrite is exact up to rounding. What is not recognised stays as it is.
"""

from deploykit.passes.cells.joined_inputs import split_joined_inputs
from deploykit.passes.cells.loops import loops_to_scans
from deploykit.passes.cells.sequences import fuse_scans
from deploykit.passes.cells.steps import fuse_steps

__all__ = ["fuse_scans", "fuse_steps", "loops_to_scans", "split_joined_inputs"]
