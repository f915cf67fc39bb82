"""Conversations: their identity, state, history and transcripts."""
