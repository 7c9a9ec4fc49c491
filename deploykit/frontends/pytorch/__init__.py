"""PyTorch models as sources. Only this package imports torch."""

from deploykit.frontends.pytorch import version  # noqa: F401  # it refuses an untested PyTorch before the others use it
from deploykit.frontends.pytorch.binding import signature_of
from deploykit.frontends.pytorch.loading import Network, opened
from deploykit.frontends.pytorch.sharing import refuse_shared_variables
from deploykit.frontends.pytorch.source import pytorch_source
from deploykit.frontends.pytorch.step import step_source

__all__ = ["Network", "opened", "pytorch_source", "refuse_shared_variables", "signature_of", "step_source"]
