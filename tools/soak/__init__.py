"""The long-running mixed load."""
