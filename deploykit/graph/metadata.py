"""What `export` and `quantize` were told, carried in the ONNX file so that no later command asks again."""

from typing import Any, Self

import onnx_ir as ir
from pydantic import BaseModel, ValidationError

from deploykit.errors import DeploykitError
from deploykit.samples.text import Text

KEY = "deploykit"
FORMAT_VERSION = 1


class SourceCheck(BaseModel):
    """How the fp32 graph compared with its source. By default, it gave the same results on made-up inputs."""

    # The real samples on which it gave them too.
    samples: int = 0
    # Why it could not be compared.
    unchecked: str | None = None
    # The samples that held the results which `record` saw, and how the graph missed those.
    recorded: int = 0
    recording_fault: str | None = None
    # The source's method and its [fix], which tell a recording of this model from one of another.
    method: str | None = None
    fixed: dict[str, Any] = {}
    # False if stages follow the model. Only `export` can then compare it with a recording.
    gives_recorded_results: bool = True
    # With `loop`, a call of the model is a whole stream of the source's calls.
    is_looped: bool = False


class Metadata(BaseModel):
    format_version: int = FORMAT_VERSION
    # What the library is called, unless `compile` is told otherwise.
    name: str | None = None
    # In hertz, for a model whose input is a waveform.
    sample_rate: int | None = None
    # The vocabulary and the labels that the library holds.
    text: Text | None = None
    # Input -> the columns of a table that it reads.
    columns: dict[str, tuple[str, ...]] | None = None
    # State input -> the output that feeds it. An initializer of the input's name is its first value; else zeros.
    state: dict[str, str] = {}
    # Dynamic dimension -> its largest value.
    limits: dict[str, int] = {}
    # Dynamic dimensions that may be 0, such as a prompt's length. The others start at 1.
    may_be_empty: list[str] = []
    # The size that a streamed model takes in chunks.
    stream: str | None = None
    # The frames of input by which a stream's outputs are late. If its size may be empty, that call is its flush.
    delay: int = 0
    # The frames of the shortest whole sequence that a streamed model's source takes.
    least_length: int = 1
    # The frames of input after which a stream has given something from every layer.
    warm_up: int = 0
    # The kind of decoding loop that `export` composed.
    decode: str | None = None
    # A streamed decoder's output that counts each call's new tokens. Its other outputs have a column for each.
    token_count: str | None = None
    # "calibration" or "evaluation" -> a path relative to the ONNX file.
    data: dict[str, str] = {}
    source_check: SourceCheck = SourceCheck()
    # The value that holds a dequantized weight -> the precision that its products run in.
    precisions: dict[str, str] = {}
    # Whether the kernels give up speed for less code, as `quantize --max-size` may decide.
    compact_code: bool = False
    # The fp32 file that a quantized model came from, relative to the ONNX file, and its SHA-256.
    source: str | None = None
    source_sha256: str | None = None
    # The budget and what `quantize` measured against it; absent in an fp32 model.
    quantization: dict[str, Any] | None = None

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        """The defaults for a file that another tool wrote."""
        try:
            metadata = cls.model_validate_json(model.metadata_props.get(KEY, "{}"))
        except ValidationError as cause:
            raise DeploykitError("the model's deploykit metadata is damaged. Export it again.") from cause
        if metadata.format_version > FORMAT_VERSION:
            raise DeploykitError(
                f"the model has format version {metadata.format_version}, and this deploykit reads up to "
                f"{FORMAT_VERSION}. Upgrade deploykit."
            )
        return metadata

    @classmethod
    def update(cls, model: ir.Model, **fields: Any) -> None:
        cls.of(model).model_copy(update=fields).store(model)

    def store(self, model: ir.Model) -> None:
        model.metadata_props[KEY] = self.model_dump_json(exclude_none=True)


def is_exported(model: ir.Model) -> bool:
    return KEY in model.metadata_props
