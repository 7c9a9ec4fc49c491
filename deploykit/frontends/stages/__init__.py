"""What stands before and after a model, joined with it into one graph and one source.

Each stage is a `Source`, exported and checked on its own. `joining` makes one stage of two, and `windows` one that
slides another along a sequence. `chain` puts a recipe's stages in order.
"""

from deploykit.frontends.stages.chain import StageChain
from deploykit.frontends.stages.forecasts import around_forecast

__all__ = ["StageChain", "around_forecast"]
