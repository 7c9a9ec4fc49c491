"""What is known of a sample that came from Python. In a file, it is the comment of the .npz."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt, ValidationError


class FedBack(BaseModel):
    """An input that was seen to take an earlier call's output."""

    output: str
    dtype: Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
    shape: tuple[NonNegativeInt, ...]  # for a batch of one
    starts_at_zero: bool


class Layout(BaseModel):
    deploykit_sample: Literal[1]  # the version of this form
    recorded: bool = False  # the model itself took these arrays, so their axes are in its order
    stream: bool = False  # each array has one more leading axis, for the calls
    batch_axes: tuple[int | None, ...] = ()  # for each array, counted from the end; empty if nothing is known
    state: dict[str, FedBack] = {}  # these inputs are left out

    @classmethod
    def of(cls, **known: object) -> Self:
        return cls.model_validate({"deploykit_sample": 1, **known})

    @classmethod
    def of_file(cls, path: Path) -> Self | None:
        """None for a file that deploykit did not write. What is wrong with a damaged one is told when it is read."""
        with suppress(OSError, ValidationError, zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(path) as file:
            return cls.model_validate_json(file.comment)
        return None

    def comment(self) -> bytes:
        return self.model_dump_json().encode()


def holds_only_our_samples(folder: Path) -> bool:
    return all(Layout.of_file(path) for path in folder.iterdir() if not path.name.startswith("."))
