"""Cross-compiled bundles for ARM boards."""
