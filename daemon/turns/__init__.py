"""Requests that take time, from arrival to their one response."""
