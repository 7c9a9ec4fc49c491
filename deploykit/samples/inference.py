"""One way to run samples through a model, whether in ONNX Runtime, in a loaded library or on a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from deploykit.errors import located
from deploykit.samples import Arrays, Interface, Sample, Samples
from deploykit.support import progress

Stream: TypeAlias = Sequence[Arrays]  # the inputs of the calls that one sample becomes


class Inference(ABC):
    interface: Interface

    @abstractmethod
    def run_stream(self, calls: Stream) -> list[Arrays]:
        """Each call's outputs. The state starts at its first value, goes from call to call, and is left out."""

    def run_sample(self, arrays: Arrays) -> Arrays:
        """A whole sample's results, in the form of a result file."""
        return self.interface.join(self.run_stream(list(self.interface.calls(arrays))))

    def result_of(self, sample: Sample) -> Arrays:
        """As `run_sample`, with the sample named in a failure."""
        with located(sample.place):
            return self.run_sample(sample.arrays)

    @contextmanager
    def results(self, samples: Samples, description: str) -> Iterator[Iterable[tuple[Sample, Arrays]]]:
        """Each sample with its results, as they arrive."""
        yield progress.track(((sample, self.result_of(sample)) for sample in samples), description, len(samples))
