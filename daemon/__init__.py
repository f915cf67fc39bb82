"""The llmuxd service."""
