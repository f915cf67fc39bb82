"""Each model's weights, context, KV ledger and scheduler, and which of them are in memory."""
