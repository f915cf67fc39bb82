"""What the daemon knows of its own health."""
