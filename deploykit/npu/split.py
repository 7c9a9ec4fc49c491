"""Share a model out between the NPU and the CPU. This needs no toolkit."""

from dataclasses import dataclass

import onnx_ir as ir

from deploykit.npu import rules
from deploykit.npu.partition import NpuRegion, cut_regions
from deploykit.npu.rewrites import chunk_lengths, detach_addends, open_single_steps


@dataclass(frozen=True)
class LeftOnCpu:
    node: str
    operator: str
    multiply_adds: int
    reason: str


@dataclass(frozen=True)
class Placement:
    model: ir.Model  # for the CPU, with an External node for each region
    regions: list[NpuRegion]
    left: list[LeftOnCpu]  # the largest first
    share: float  # of the multiply-adds, with dynamic dimensions at 1 and each loop's body counted once


def split(source: ir.Model, plain_ops: bool = False) -> Placement:
    model = source.clone()
    for rewrite in (detach_addends, open_single_steps):
        rules.learn_shapes(model)
        rewrite(model.graph)
    rules.learn_shapes(model)
    work = {node: rules.work(node) for node in rules.products(model.graph)}
    reasons = {node: rules.obstacle(node) or "it is too small to be worth a hand-over" for node in work}
    chunked = chunk_lengths(model.graph, 1 if plain_ops else rules.CHUNK)
    rules.learn_shapes(model)
    regions = cut_regions(model, chunked)
    left = [LeftOnCpu(str(node.name), node.op_type, work[node], reasons[node]) for node in work if node.graph]
    left.sort(key=lambda product: -product.multiply_adds)
    total = sum(work.values())
    return Placement(model, regions, left, (total - sum(product.multiply_adds for product in left)) / (total or 1))
