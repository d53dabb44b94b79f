"""Proof that the kernels are right, with a GPU and without one."""
