"""`llmuxctl eval`: how often a model, an adapter or a collection gets an app's cases right."""
