"""The recipe's `[decode]` table."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_STEPS = 100_000
MAX_BEAMS = 256

Token = Annotated[int, Field(ge=0, lt=2**31)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]

_ENCODER_DECODER = ("step", "token", "logits", "start", "end", "max_length", "feed")
# Kind -> the keys that it needs, and the keys that it may have.
_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "greedy": (_ENCODER_DECODER, ("state",)),
    "beam": (_ENCODER_DECODER, ("state", "beams", "length_penalty")),
    "ctc": (("logits", "blank", "time_axis"), ("lengths",)),
    "sample": (("token", "logits", "max_length", "state"), ("start", "end", "top_k")),
    "forecast": (("history", "prediction", "steps", "time_axis"), ("state",)),
}


class Decode(BaseModel):
    """With `step`, the recipe's model is the encoder. To sample or forecast, the model itself is the step."""

    model_config = ConfigDict(extra="forbid", strict=True)

    kind: Annotated[
        Literal["greedy", "beam", "ctc", "sample", "forecast"], BeforeValidator(lambda kind: str(kind).lower())
    ] = "greedy"
    step: str | None = None
    feed: dict[str, str] = {}  # step input = encoder output or input
    state: dict[str, str] = {}  # step input = step output
    token: str = ""
    logits: str = ""
    start: Token | None = None
    end: Token | None = None
    max_length: Steps = 1

    beams: int = Field(default=4, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1.0, ge=0, le=5)

    top_k: int | None = Field(default=None, ge=1)

    blank: int = 0  # a negative one counts from the last class
    lengths: str | None = None
    time_axis: int = Field(default=0, ge=0)

    history: str = ""
    prediction: str = ""
    steps: Steps = 1

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        needed, optional = _KEYS[self.kind]
        for key in sorted(self.model_fields_set - {"kind", *needed, *optional}):
            kinds = " or ".join(f'"{kind}"' for kind, keys in _KEYS.items() if key in keys[0] + keys[1])
            raise ValueError(f'{key} has no meaning for kind = "{self.kind}". Remove it, or set kind = {kinds}')
        if missing := [key for key in needed if key not in self.model_fields_set or getattr(self, key) in (None, {})]:
            raise ValueError(f'kind = "{self.kind}" also needs {", ".join(missing)}')
        return self
