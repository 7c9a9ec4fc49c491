"""An echo state network keeps its reservoir as a sparse matrix."""

import pytest
import torch
from torch import nn

from tests.frontends.pytorch.test_refusals import place

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Sparse CSR")]


class Reservoir(nn.Module):
    def __init__(self):
        super().__init__()
        weights = torch.randn(4, 4).relu() / 3
        self.register_buffer("listed", weights.to_sparse())
        self.compressed = weights.to_sparse_csr()

    def forward(self, x):
        h = x.new_zeros(4, len(x))
        for frame in x.unbind(1):
            h = (torch.sparse.mm(self.listed.to(x.device).t(), h) + self.compressed @ h + frame.T).tanh()
        return h + self.listed.to_dense()[0, 1]

    def reads_the_values(self, x):
        return x + self.listed.values().mean()  # here


def test_products(captured):
    captured(Reservoir())


def test_any_other_use_is_refused(refusal):
    said = refusal(method := Reservoir().reads_the_values, shape={"x": [1, 4]})
    assert place(method) in said and "`to_dense()`" in said
