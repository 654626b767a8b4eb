"""The sampled softmax of the peers on PyTorch."""

from typing import Any

import torch


def sampled_loss(weights: Any, bias: Any, features: Any, targets: Any, size: int) -> Any:
    sampled = torch.randint(len(weights), (size,), device=weights.device)
    words = torch.cat([sampled, targets])
    rows, biases = weights.index_select(0, words), bias.index_select(0, words)
    others = torch.nn.functional.linear(features, rows[:size], biases[:size])
    others.masked_fill_(targets[:, None] == sampled, -torch.inf)
    own = (features * rows[size:]).sum(dim=1) + biases[size:]
    return (torch.logaddexp(others.logsumexp(dim=1), own) - own).mean()
