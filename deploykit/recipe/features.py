"""The recipe's `[features]` table. Its keys and their defaults are those of the function that `like` names."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from deploykit.errors import suggestion

MAX_POINTS = 1 << 16
MAX_BINS = 1024


def _choice(given: Any) -> Any:
    """TOML has no None, so `false` stands for it. In Python, a function such as `np.max` goes by its name."""
    given = getattr(given, "__name__", given)
    given = given.lower().removesuffix("_window") if isinstance(given, str) else given
    return None if given is False or given == "none" else given


def _no_dither(amount: Any) -> Any:
    if amount:
        raise ValueError("it adds random noise, which is for training. Remove it")
    return amount


Choice = BeforeValidator(_choice)
Points = Annotated[int, Field(ge=1, le=MAX_POINTS)]
Bins = Annotated[int, Field(ge=1, le=MAX_BINS)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
TopDb = Annotated[NonNegative | None, Choice]
MelNorm = Annotated[Literal["slaney"] | None, Choice]
DctNorm = Annotated[Literal["ortho"] | None, Choice]
WindowName = Annotated[Literal["hann", "hamming", "blackman", "bartlett", "boxcar"], Choice]
PadMode = Annotated[Literal["constant", "reflect", "symmetric", "edge", "replicate"], Choice]


class Features(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: str
    like: str
    sample_rate: int | None = Field(
        default=None, ge=1, validation_alias=AliasChoices("sample_rate", "sample_frequency", "sr")
    )
    scale: Positive = 1  # of the waveform: 32768 for a model that was trained on 16-bit numbers
    layout: list[Literal[1, "frames", "bins"]] = [1, "frames", "bins"]
    lengths: str | None = None  # an input of the model that takes the number of frames


class KaldiKeys(Features):
    blackman_coeff: float = 0.42
    channel: Literal[-1, 0] = -1
    dither: Annotated[float, BeforeValidator(_no_dither)] = 0
    energy_floor: NonNegative = 1
    frame_length: Positive = 25
    frame_shift: Positive = 10
    high_freq: float = 0
    htk_compat: bool = False
    low_freq: NonNegative = 20
    min_duration: float = Field(default=0, ge=0, le=0)
    num_mel_bins: Bins = 23
    preemphasis_coefficient: float = Field(default=0.97, ge=0, le=1)
    raw_energy: bool = True
    remove_dc_offset: bool = True
    round_to_power_of_two: bool = True
    snip_edges: bool = True
    subtract_mean: bool = False
    use_energy: bool = False
    vtln_high: float = -500
    vtln_low: float = 100
    vtln_warp: Positive = 1
    window_type: Annotated[Literal["povey", "hanning", "hamming", "blackman", "rectangular"], Choice] = "povey"


class KaldiFbank(KaldiKeys):
    use_log_fbank: bool = True
    use_power: bool = True


class KaldiMfcc(KaldiKeys):
    cepstral_lifter: float = 22
    num_ceps: Bins = 13


class DecibelKeys(Features):
    """The last three are for training code that takes the natural logarithm instead, or none."""

    top_db: TopDb = 80
    log: bool = True
    log_offset: Positive | None = None  # log(mel + offset)
    log_floor: Positive | None = None  # log(max(mel, floor))


class TorchaudioKeys(DecibelKeys):
    n_fft: Points = 400
    win_length: Points | None = None
    hop_length: Points | None = None
    f_min: NonNegative = 0
    f_max: Positive | None = None
    pad: int = Field(default=0, ge=0, le=MAX_POINTS)
    n_mels: Bins = 128
    window_fn: WindowName = "hann"
    wkwargs: dict[Literal["periodic"], bool] | None = None
    power: Positive = 2
    normalized: bool = False
    center: bool = True
    pad_mode: PadMode = "reflect"
    onesided: Literal[True] | None = None
    mel_scale: Annotated[Literal["htk", "slaney"], Choice] = "htk"


class TorchaudioMel(TorchaudioKeys):
    """`MelSpectrogram`, and then `AmplitudeToDB`."""

    norm: MelNorm = None
    stype: Annotated[Literal["power", "magnitude"], Choice] = "power"
    top_db: TopDb = None


class TorchaudioMfcc(TorchaudioKeys):
    n_mfcc: Bins = 40
    dct_type: Literal[2] = 2
    norm: DctNorm = "ortho"
    log_mels: bool = False
    mel_norm: MelNorm = None  # the `norm` of its `melkwargs`


class LibrosaKeys(DecibelKeys):
    n_fft: Points = 2048
    hop_length: Points = 512
    win_length: Points | None = None
    window: WindowName = "hann"
    center: bool = True
    pad_mode: PadMode = "constant"
    power: Positive = 2
    n_mels: Bins = 128
    fmin: NonNegative = 0
    fmax: Positive | None = None
    htk: bool = False
    ref: Annotated[Positive | Literal["max"], Choice] = 1
    amin: Positive = 1e-10


class LibrosaMel(LibrosaKeys):
    """`melspectrogram`, and then `power_to_db`."""

    norm: MelNorm = "slaney"


class LibrosaMfcc(LibrosaKeys):
    n_mfcc: Bins = 20
    dct_type: Literal[1, 2, 3] = 2
    norm: DctNorm = "ortho"
    lifter: NonNegative = 0
    mel_norm: MelNorm = "slaney"


_TABLES: dict[str, dict[str, type[Features]]] = {
    "kaldi": {"log_mel": KaldiFbank, "mfcc": KaldiMfcc},
    "torchaudio": {"log_mel": TorchaudioMel, "mfcc": TorchaudioMfcc},
    "librosa": {"log_mel": LibrosaMel, "mfcc": LibrosaMfcc},
}


def _features(given: Any) -> Features:
    if not isinstance(given, dict):
        raise ValueError('give a table, as in { kind = "log_mel", like = "kaldi", num_mel_bins = 80 }')
    keys = given | {key: str(given.get(key, "")).lower() for key in ("kind", "like")}
    for key, choices in (("like", _TABLES), ("kind", _TABLES["kaldi"])):
        if keys[key] not in choices:
            raise ValueError(f"{key} is {repr(given[key]) if key in given else 'missing'}. Give {' or '.join(choices)}")
    table = _TABLES[keys["like"]][keys["kind"]]
    if table is TorchaudioMfcc and isinstance(inner := keys.get("melkwargs"), dict):
        del keys["melkwargs"]
        keys |= {"mel_norm" if key == "norm" else key: value for key, value in inner.items()}
    for key in keys.keys() - {*table.model_fields, "sample_frequency", "sr"}:
        advice = suggestion(key, table.model_fields).removesuffix(".")
        raise ValueError(f"{key} is no key of {keys['like']}'s {keys['kind']}. {advice}")
    features = table.model_validate(keys)
    if sorted(str(axis) for axis in features.layout if axis != 1) != ["bins", "frames"]:
        raise ValueError('layout must have "frames" and "bins" once each, as in [1, "bins", "frames"]')
    return features


FeaturesTable = Annotated[Features, PlainValidator(_features)]
