"""Scores a model against masks or tags."""
