"""Races ELMo against the same model on PyTorch's nn.LSTM with `proj_size`."""
