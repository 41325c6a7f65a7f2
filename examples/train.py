"""Train a small character model twice, on torch's attention and on attnc's, and compare the losses.

python examples/train.py [--steps 200]
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import attnc

WIDTH, LENGTH, BATCH = 64, 128, 4
TEXT = torch.tensor(list(Path(__file__).read_bytes()))  # it learns its own source


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 256)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, tokens):
        x = self.characters(tokens) + self.positions.weight
        return self.head(self.layers(x, self.mask, is_causal=True))


def train(steps):
    torch.manual_seed(0)
    model, losses = Model(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        batch = TEXT[torch.randint(len(TEXT) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

theirs = train(steps)
with attnc.torch.patch():  # the only change
    ours = train(steps)

print("step   torch   attnc")
for step in range(0, steps, max(steps // 10, 1)):
    print(f"{step:4}  {theirs[step]:.4f}  {ours[step]:.4f}")
