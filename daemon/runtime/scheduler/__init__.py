"""Which tokens the engine computes next."""
