"""Embeddings, and the collections that are classified and searched by them."""
