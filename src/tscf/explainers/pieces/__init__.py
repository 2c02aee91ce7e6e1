"""The search for stretches that follow real series, which `Splice` and `Adjust` share."""
