"""Recipes: functions that add the stages of one training method to a pipeline."""
