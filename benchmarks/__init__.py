"""Benchmarks of webseg against peer implementations. Not installed; requires the `bench` extra."""
