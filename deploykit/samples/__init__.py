"""A model's inputs: read from any form of DATA, and checked against the model."""

from deploykit.samples.batch_axis import with_batch_axis
from deploykit.samples.batches import first_calls
from deploykit.samples.collection import Sample, Samples
from deploykit.samples.interface import Arrays, Interface, Tensor
from deploykit.samples.sources import Data, find_sources, first_arrays, save_arrays, save_data, saving_samples

__all__ = [
    "Arrays",
    "Data",
    "Interface",
    "Sample",
    "Samples",
    "Tensor",
    "find_sources",
    "first_arrays",
    "first_calls",
    "save_arrays",
    "save_data",
    "saving_samples",
    "with_batch_axis",
]
