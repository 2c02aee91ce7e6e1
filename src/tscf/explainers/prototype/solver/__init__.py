"""The Pyomo model, and running a solver on it."""
