"""Write a captured program as ONNX.

`program` sorts torch.export's flat list of operators into regions. `walk` goes through them and makes writes into
tensors pure. `liveness` finds what the results need, and `aliases` what a copy would lose. `rules` has each ATen
operator's ONNX form, and `control` builds If, Scan and Loop.
"""

from deploykit.frontends.pytorch.translation.model import next_name, translated

__all__ = ["next_name", "translated"]
