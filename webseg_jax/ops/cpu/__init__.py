"""Kernels, with their gradients, in the forms that XLA's CPU backend runs fastest."""
