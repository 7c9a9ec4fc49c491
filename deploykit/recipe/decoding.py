"""The recipe's `[decode]` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from deploykit.samples.rows import FUTURE

PARTS = ("step", "predictor", "joiner")
ARRAYS = ("transitions", "start_scores", "end_scores")
MAX_STEPS = 100_000
MAX_BEAMS = 256
MAX_CONTEXT = MAX_SYMBOLS = 64

Token = Annotated[int, Field(ge=0, lt=2**31)]
Context = Annotated[list[Annotated[int, Field(ge=-1, lt=2**31)]], Field(min_length=1, max_length=MAX_CONTEXT)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]

_ENCODER_DECODER = ("step", "token", "logits", "start", "end", "max_length", "feed")
_PREDICTOR = ("token", "prediction", "state", "context", "start")
_SCORES = ("scores", "probabilities")
# Kind -> the keys that it needs, and the keys that it may have.
_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "greedy": (_ENCODER_DECODER, ("state", *_SCORES)),
    "beam": (_ENCODER_DECODER, ("state", "beams", "length_penalty", *_SCORES)),
    "ctc": (("logits", "blank", "time_axis"), ("lengths", "beams", "frames", *_SCORES)),
    "transducer": (
        ("predictor", "joiner", "blank", "time_axis"),
        (*_PREDICTOR, "feed", "logits", "lengths", "max_symbols", "unknown", "frames", *_SCORES),
    ),
    "crf": (
        ("logits", "transitions", "time_axis"),
        ("start_scores", "end_scores", "start", "end", "transposed", "lengths", "scores"),
    ),
    "sample": (("token", "logits", "max_length", "state"), ("start", "end", "top_k", *_SCORES)),
    "forecast": (("history", "prediction", "steps", "time_axis"), ("state", "covariates")),
}


def future_input(name: str) -> str:
    """What a forecast calls the input that holds the future of this one."""
    return f"{FUTURE}_{name}"


class Decode(BaseModel):
    """With `parts`, the recipe's model is the encoder. To sample or forecast, the model itself is the step."""

    model_config = ConfigDict(extra="forbid", strict=True)

    kind: Annotated[
        Literal["greedy", "beam", "ctc", "transducer", "crf", "sample", "forecast"],
        BeforeValidator(lambda kind: str(kind).lower()),
    ] = "greedy"
    step: str | None = None
    feed: dict[str, str] = {}  # step input = encoder output or input
    state: dict[str, str] = {}  # step input = step output
    token: str = ""
    logits: str = ""
    probabilities: bool | None = None  # whether `logits` holds those. By default, the graph tells
    start: Token | None = None
    end: Token | None = None
    max_length: Steps = 1
    # Whether the outputs of these names are wanted.
    frames: bool = False
    scores: bool = False

    beams: int = Field(default=4, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1.0, ge=0, le=5)

    top_k: int | None = Field(default=None, ge=1)

    blank: int = 0  # a negative one counts from the last class
    lengths: str | None = None
    time_axis: int = Field(default=0, ge=0)

    predictor: str | None = None
    joiner: str | None = None
    # How many tokens the predictor sees, or the very tokens that it sees first.
    context: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] | Context | None = None
    max_symbols: int | None = Field(default=None, ge=1, le=MAX_SYMBOLS)
    unknown: Token | None = None  # a class that counts as the blank

    # Each is a weight's name or a .npy file.
    transitions: str = ""
    start_scores: str | None = None
    end_scores: str | None = None
    transposed: bool = False  # the transitions are [to, from]

    history: str = ""
    prediction: str = ""
    steps: Steps = 1
    covariates: list[Annotated[int, Field(ge=0)] | str] = []  # features of the history, and other inputs

    _live_step: Any = PrivateAttr(default=None)

    @property
    def live_step(self) -> Any:
        """A model that Python gave as `step`, which is then only a name."""
        return self._live_step

    @property
    def parts(self) -> dict[str, str]:
        """The models that it needs beside the recipe's own, by their keys."""
        return {key: source for key in PARTS if (source := getattr(self, key))}

    @property
    def context_size(self) -> int | None:
        return len(self.context) if isinstance(self.context, list) else self.context

    @property
    def can_stream(self) -> bool:
        """Whether a token is final as soon as its frame has been read."""
        return self.kind == "transducer" or (self.kind == "ctc" and "beams" not in self.model_fields_set)

    @property
    def needs_log_probabilities(self) -> bool:
        """Whether it reads more of the scores than which is the largest."""
        return self.scores or self.kind in ("beam", "sample") or "beams" in self.model_fields_set

    @model_validator(mode="wrap")
    @classmethod
    def _keeps_a_live_step(cls, keys: Any, validate: Any) -> Self:
        if not (isinstance(keys, dict) and callable(step := keys.get("step"))):
            return validate(keys)
        decode = validate(keys | {"step": "step"})
        decode._live_step = step
        return decode

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        needed, optional = _KEYS[self.kind]
        for key in sorted(self.model_fields_set - {"kind", *needed, *optional}):
            kinds = " or ".join(f'"{kind}"' for kind, keys in _KEYS.items() if key in keys[0] + keys[1])
            raise ValueError(f'{key} has no meaning for kind = "{self.kind}". Remove it, or set kind = {kinds}')
        if missing := [key for key in needed if key not in self.model_fields_set or getattr(self, key) in (None, {})]:
            raise ValueError(f'kind = "{self.kind}" also needs {", ".join(missing)}')
        for tag in ("start", "end"):
            if {tag, f"{tag}_scores"} <= self.model_fields_set:
                raise ValueError(f"{tag} and {tag}_scores say the same thing in two ways. Keep one")
        if len(set(self.covariates)) < len(self.covariates):
            raise ValueError("covariates names one of them twice")
        if len(self.feed) > 1 and self.kind == "transducer":
            raise ValueError("feed takes one pair: the joiner's input for a frame, and the encoder's output")
        return self
