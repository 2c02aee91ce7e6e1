"""Words, HTML and saved results."""
