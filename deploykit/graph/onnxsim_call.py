"""onnxsim folds constants in ONNX Runtime, so it too runs in `isolation`'s worker."""

import sys
from collections.abc import Sequence


def simplify(model: bytes, skipped_passes: Sequence[str], most_folded_bytes: int) -> bytes:
    # onnxsim imports torch if it can, for a feature that we do not use. That would add seconds to every export.
    sys.modules["torch"] = None  # type: ignore[assignment]
    import onnx
    import onnxsim

    simplified, _ = onnxsim.simplify(
        onnx.ModelProto.FromString(model),
        skipped_optimizers=list(skipped_passes),
        tensor_size_threshold=f"{most_folded_bytes >> 10}KB",
        certify=False,
    )
    return bytes(simplified.SerializeToString())
