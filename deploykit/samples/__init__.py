"""A model's inputs: read from any form of DATA, checked against the model, or made up."""

from deploykit.samples.collection import Sample, Samples
from deploykit.samples.generated import random_samples
from deploykit.samples.interface import Arrays, Interface, Tensor
from deploykit.samples.sources import Data, first_arrays, save_arrays

__all__ = [
    "Arrays",
    "Data",
    "Interface",
    "Sample",
    "Samples",
    "Tensor",
    "first_arrays",
    "random_samples",
    "save_arrays",
]
