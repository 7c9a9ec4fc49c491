"""CTC's best path: each frame's likeliest class, without repeats and blanks."""

import onnx_ir as ir

from deploykit.decoding.interface import describe, find, infer_afresh, output_tokens, size_along
from deploykit.errors import DeploykitError
from deploykit.graph.build import Builder
from deploykit.graph.shapes import dims
from deploykit.recipe.decoding import Decode


def ctc(model: ir.Model, decode: Decode) -> ir.Model:
    graph, time = model.graph, decode.time_axis
    logits = find(graph.outputs, decode.logits, "logits", "output of the model")
    offered, declared_rank = [*graph.outputs, *graph.inputs], len(dims(logits))
    infer_afresh(model)
    shape = dims(logits) or [None] * declared_rank
    if len(shape) not in (2, 3) or time >= len(shape) or shape[time] == 1:
        raise DeploykitError(
            f"[decode] time_axis is {time}, which is no axis of frames in {describe(logits)}. CTC takes logits such "
            "as [batch, time, classes] with time_axis = 1, or [time, batch, classes] with time_axis = 0."
        )
    *batch_axis, class_axis = (axis for axis in range(len(shape)) if axis != time)
    if isinstance(classes := shape[class_axis], int) and not -classes <= decode.blank < classes:
        raise DeploykitError(
            f"[decode] blank is {decode.blank}, but {describe(logits)} has {classes} classes. Give the blank's "
            "index, or -1 for the last."
        )
    b = Builder(graph, "decode/")
    graph.outputs.clear()

    blank = decode.blank if decode.blank >= 0 else b.Add(size_along(b, logits, class_axis), decode.blank)
    ordered = b.Transpose(logits, perm=[*batch_axis, time, class_axis])
    best = b.ArgMax(ordered if batch_axis else b.Unsqueeze(ordered, [0]), axis=2, keepdims=0)
    frames = b.Squeeze(size_along(b, best, 1), [0])
    frame = b.Range(0, frames, 1)
    changed = b.Or(b.Equal(frame, 0), b.Not(b.Equal(best, b.Gather(best, b.Max(b.Sub(frame, 1), 0), axis=1))))
    keep = b.And(changed, b.Not(b.Equal(best, blank)))
    if decode.lengths is not None:
        lengths = find(offered, decode.lengths, "lengths", "output or input of the model")
        keep = b.And(keep, b.Less(frame, b.Reshape(b.Cast(lengths, to=ir.DataType.INT64), [-1, 1])))

    # Kept frames fill a row from the front and the others from the back, so that each place is written once.
    ones = b.Cast(keep, to=ir.DataType.INT64)
    so_far = b.CumSum(ones, 1)
    places = b.Sub(b.Where(keep, so_far, b.Add(b.Sub(frames, frame), so_far)), 1)
    tokens = b.ScatterElements(best, places, b.Where(keep, best, blank), axis=1)
    output_tokens(b, tokens, b.ReduceSum(ones, [1], keepdims=0), shape[batch_axis[0]] if batch_axis else 1, shape[time])
    return model
