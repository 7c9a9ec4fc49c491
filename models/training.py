"""The one training loop. Runs are seeded and use one thread, so they repeat exactly on one machine."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from models.task import DATA_HELP, Example, Task, as_torch

PADDING = -100  # the target that PyTorch's cross entropy ignores

Loss = Callable[..., Tensor]  # called with the net, the batch's targets, and its inputs by name


def label_loss(net: nn.Module, target: Tensor, **inputs: Tensor) -> Tensor:
    return nn.functional.cross_entropy(net(**inputs).flatten(0, -2), target.flatten())


def batches(examples: Sequence[Example], size: int, random: np.random.Generator) -> list[list[Example]]:
    """One epoch. A batch holds inputs of one shape, so no model needs a padding mask."""
    by_shape = defaultdict(list)
    for i in random.permutation(len(examples)):
        by_shape[tuple(array.shape for array in examples[i].inputs.values())].append(examples[i])
    chunks = [group[start : start + size] for group in by_shape.values() for start in range(0, len(group), size)]
    return [chunks[i] for i in random.permutation(len(chunks))]


def batch_loss(net: nn.Module, loss: Loss, batch: list[Example], axis: int) -> Tensor:
    inputs = {name: np.concatenate([example.inputs[name] for example in batch], axis) for name in batch[0].inputs}
    target = pad_sequence([torch.from_numpy(e.target) for e in batch], batch_first=axis == 0, padding_value=PADDING)
    return loss(net, target, **as_torch(inputs))


def train(task_type: type[Task], loss: Loss, *, epochs: int, batch_size: int, rate: float) -> None:
    """Fit a new net, replace the task's weights, and print the held-out score."""
    parser = argparse.ArgumentParser(description=task_type.__doc__)
    parser.add_argument("--data", type=Path, default=Task.data, help=DATA_HELP)
    task = task_type(parser.parse_args().data)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    split, net, random = task.split(), task.net(), np.random.default_rng(0)

    plan = [batches(split.training, batch_size, random) for _ in range(epochs)]
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, sum(map(len, plan)), pct_start=0.1)
    for number, epoch in enumerate(plan, 1):
        total = 0.0
        for batch in epoch:
            optimizer.zero_grad()
            value = batch_loss(net, loss, batch, task.batch_axis)
            (value * len(batch) / batch_size).backward()  # a rare shape's small batch must not count as a full one
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            total += value.item() * len(batch)
        print(f"epoch {number}/{epochs}: loss {total / len(split.training):.4f}", flush=True)

    save_file(net.state_dict(), task.weights_path)
    net.eval()
    score = task.score([task.predict(net, example.inputs) for example in split.held_out], split.held_out)
    print(f"held-out {task.metric}: {score:.4f}, against {task.baseline(split):.4f} for {task.baseline_rule}")
