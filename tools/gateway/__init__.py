"""An OpenAI-compatible HTTP front for the socket."""
