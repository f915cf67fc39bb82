"""The socket, its connections and the methods they call."""
