"""The inside of the contract: from a question, through a search, to a checked result."""
