"""One sample that has not been read yet."""

import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from tokenize import TokenError

from google.protobuf.message import DecodeError

from deploykit.errors import DeploykitError, located
from deploykit.samples.interface import Arrays
from deploykit.samples.layout import SampleLayout
from deploykit.samples.results import RecordedResults

MAX_SAMPLE_BYTES = 2 << 30
DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
)


@dataclass(frozen=True, slots=True, eq=False)
class SampleSource:
    name: str
    place: str  # for messages
    reader: Callable[[], Arrays]
    layout: SampleLayout | None = None  # if it came from Python
    advice: str = ""  # for when it does not fit the model
    recorded: RecordedResults | None = None

    def read(self) -> Arrays:
        with located(self.place):
            try:
                return self.reader()
            except OSError as error:
                raise DeploykitError(f"it cannot be read ({error.strerror or error}).") from error
            except DAMAGE as error:
                raise DeploykitError(f"it is damaged, or not numpy's format ({error}). Save it again.") from error


def check_size(count: int) -> None:
    if count > MAX_SAMPLE_BYTES:
        raise DeploykitError(f"it holds {count:,} bytes, over the limit of {MAX_SAMPLE_BYTES:,}. Split it.")
