"""The provably closest mix of real series, for tree ensembles and linear models."""
