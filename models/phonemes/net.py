"""Encoder-decoder with Bahdanau attention. The recipe runs `step` in a beam search."""

import torch
from torch import Tensor, nn


class PhonemeNet(nn.Module):
    def __init__(self, letters: int = 27, phonemes: int = 41, embedding: int = 32, hidden: int = 128) -> None:
        super().__init__()
        self.embed_letter = nn.Embedding(letters, embedding)
        self.encoder = nn.LSTM(embedding, hidden // 2, num_layers=2, bidirectional=True, batch_first=True)
        self.first_state = nn.Linear(hidden, hidden)
        self.key = nn.Linear(hidden, hidden // 2)
        self.query = nn.Linear(hidden, hidden // 2, bias=False)
        self.energy = nn.Linear(hidden // 2, 1, bias=False)
        self.embed_phoneme = nn.Embedding(phonemes, embedding)
        self.decoder = nn.GRUCell(embedding + hidden, hidden)
        self.classify = nn.Linear(2 * hidden, phonemes)

    def forward(self, letters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[batch, letters] -> what the decoder attends to, its keys, and the decoder's first state"""
        memory, _ = self.encoder(self.embed_letter(letters))
        return memory, self.key(memory), torch.tanh(self.first_state(memory[:, 0]))

    def step(self, token: Tensor, h: Tensor, memory: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The last phoneme, [batch] -> the next one's logits, and the next state"""
        attention = self.energy(torch.tanh(keys + self.query(h)[:, None])).softmax(1)
        context = (attention * memory).sum(1)
        h = self.decoder(torch.cat([self.embed_phoneme(token), context], -1), h)
        return self.classify(torch.cat([h, context], -1)), h
