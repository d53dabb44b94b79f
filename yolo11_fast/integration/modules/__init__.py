"""Swaps of a network's modules, and the checks that guard them."""
