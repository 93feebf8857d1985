"""The task that ../judge.py sets for this folder's sources: a softmax of each row."""

import torch


def inputs(device):
    torch.manual_seed(0)
    return [30 * torch.randn(64, 1001, device=device)]


def reference(x):
    return x.softmax(1)
