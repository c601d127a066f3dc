"""Faster forms of autograd and of `torch.optim.Adam`. Each is tested against the original."""
