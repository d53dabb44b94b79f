"""The fused ops. Each checks its arguments, then runs its Triton kernel or its PyTorch twin."""
