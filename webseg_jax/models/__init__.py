"""Networks in Flax Linen, and their pretrained weights."""
