"""Blocks as people who fork YOLOv7 write them."""

import torch
import torch.nn.functional as F
from torch import nn

from repyolo import block


@block
class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.excite = nn.Sequential(nn.Linear(channels, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, channels))
        self.strength = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * (self.strength * self.excite(x.mean((2, 3)))).sigmoid()[..., None, None]


@block
class ChannelMix(nn.Module):
    def __init__(self, channels, kernel=3):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, kernel, padding="same")

    def forward(self, x):
        halves = x.view(2 * x.shape[0], -1, *x.shape[2:])  # fails on a channels-last map
        return x * self.conv(halves.mean((2, 3)).view(x.shape[0], 1, -1)).sigmoid().view(x.shape[0], -1, 1, 1)


@block
class Attention(nn.Module):
    def __init__(self, channels, heads):
        super().__init__()
        self.attend, self.drop = nn.MultiheadAttention(channels, heads, batch_first=True), nn.Dropout(0.1)

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        return x + self.drop(self.attend(tokens, tokens, tokens)[0]).transpose(1, 2).reshape(x.shape)


@block
class Bare(nn.Module):
    def __init__(self, c1, c2, stride=1):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(c1, c2, 3, stride, 1, bias=False), nn.BatchNorm2d(c2)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)))


@block
class Traps(nn.Module):
    """Only `up` and `up_norm` can be folded."""

    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels[0], channels[0], 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels[0]) for _ in range(4))
        self.up, self.up_norm = (
            nn.ConvTranspose2d(channels[1], channels[0], 2, 2),
            nn.BatchNorm2d(channels[0], affine=False),
        )

    def forward(self, maps):
        x = maps[0] + self.up_norm(self.up(maps[1]))
        x = (read_twice := self.convs[0](x)) + self.norms[0](read_twice)
        x = self.norms[1](self.convs[1](x).relu_())
        x = self.norms[2](self.convs[2](x)) + self.convs[2](x.flip(2))
        return self.norms[3](self.convs[3](x)) * self.norms[3].weight.view(-1, 1, 1)
