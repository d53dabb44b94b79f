"""The plain PyTorch twin of each op, and the reference modules built on them."""
