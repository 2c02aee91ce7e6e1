"""The explainers, and the search steps that they share. None imports another."""
