"""Picks tokens from logits: freely, under a constraint, or to score options."""
