"""One view of any model, and batching."""
