"""A list on disk, for results that are read several times and may not fit in memory."""

import pickle
import weakref
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import Generic, TypeVar

T = TypeVar("T")


class Spool(Generic[T]):
    def __init__(self) -> None:
        self._file = TemporaryFile(prefix="deploykit-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        self.bytes = 0

    def append(self, item: T) -> None:
        self._starts.append(self._file.seek(self.bytes))
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        self.bytes = self._file.tell()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))
