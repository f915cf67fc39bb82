"""The paged KV cache: the block ledger and its disk tier."""
