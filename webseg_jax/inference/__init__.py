"""Batched prediction: network scores, upsampling and the dense CRF."""
