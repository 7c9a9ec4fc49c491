"""The fallback, for what `capture` cannot take: torch.jit.trace, and PyTorch's deprecated exporter.

It knows more of the rare operators, and follows no Python loop or branch.
"""
