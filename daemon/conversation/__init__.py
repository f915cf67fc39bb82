"""Sessions and their turns: chat, choice, edits, opening and closing."""
