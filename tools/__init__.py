"""llmuxctl and what it runs."""
