"""PyTorch models as sources. Only this package imports torch."""

from deploykit.exporter.pytorch.loading import Network, opened
from deploykit.exporter.pytorch.source import pytorch_source
from deploykit.exporter.pytorch.step import step_source

__all__ = ["Network", "opened", "pytorch_source", "step_source"]
