"""Host-side data preparation. No module imports JAX, so worker processes never open an accelerator."""

__version__ = "0.2.0"
