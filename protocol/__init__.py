"""The wire format and the Python clients. Imports only msgpack."""
