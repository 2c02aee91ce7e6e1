"""Changes that have a name and a few parameters, with one module for each kind."""
