"""Trees and linear forms read from a fitted model, and their compiled scorer."""
