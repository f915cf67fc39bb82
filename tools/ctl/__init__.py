"""The llmuxctl command."""
