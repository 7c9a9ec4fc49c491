"""A model's inputs: read from any form of DATA, checked against the model, or made up."""

from deploykit.samples.batches import first_call
from deploykit.samples.collection import Sample, Samples
from deploykit.samples.generated import random_samples
from deploykit.samples.interface import Arrays, Interface, Tensor, with_batch_axis
from deploykit.samples.sources import Data, find_sources, first_arrays, save_arrays, save_data

__all__ = [
    "Arrays",
    "Data",
    "Interface",
    "Sample",
    "Samples",
    "Tensor",
    "find_sources",
    "first_arrays",
    "first_call",
    "random_samples",
    "save_arrays",
    "save_data",
    "with_batch_axis",
]
