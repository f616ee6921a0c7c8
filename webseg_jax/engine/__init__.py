"""Execution: devices, input pipelines, feature storage, the training step and loop, checkpoints, metrics."""
