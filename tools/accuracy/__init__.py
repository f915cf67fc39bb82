"""Measures whether jump-forward and the JSON layout change how often a model answers correctly."""
