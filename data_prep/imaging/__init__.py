"""Decoding, encoding and geometry of images and masks."""
