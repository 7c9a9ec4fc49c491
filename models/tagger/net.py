"""Bidirectional LSTM with self-attention: a label for every step."""

from torch import Tensor, nn


class TaggerNet(nn.Module):
    def __init__(
        self, buckets: int = 8192, features: int = 5, embedding: int = 24, hidden: int = 64, tags: int = 17
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(buckets, embedding)
        nn.init.normal_(self.embed.weight, std=0.1)  # a bucket that training never reaches should say little
        self.dropout = nn.Dropout(0.4)
        self.lstm = nn.LSTM(features * embedding, hidden, bidirectional=True, batch_first=True)
        self.attention = nn.MultiheadAttention(2 * hidden, num_heads=4, batch_first=True)
        self.norm = nn.LayerNorm(2 * hidden)
        self.classify = nn.Linear(2 * hidden, tags)

    def forward(self, words: Tensor) -> Tensor:
        """[batch, words, features] hashes -> [batch, words, tags]"""
        states, _ = self.lstm(self.dropout(self.embed(words).flatten(2)))
        attended, _ = self.attention(states, states, states, need_weights=False)
        return self.classify(self.dropout(self.norm(states + self.dropout(attended))))
