"""PyTorch's functions on their way to torch.export, with stand-ins for those that it would get wrong."""
