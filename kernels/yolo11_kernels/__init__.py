"""Triton kernels with their limits, launch configs and launchers. Nothing here knows of autograd."""
