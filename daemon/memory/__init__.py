"""Who may hold how much: the buffers, and each client's share of every limit."""
