"""PrototypeMIQP: the provably closest mix of real series.

`build_problem` turns a query into a `Problem`, with `margins` from the models. `strategy` solves
it: `search` chains the methods in `exact/` and `heuristic/`, `solver/` runs the Pyomo model, and
`repair` and `verification` make sure that the models accept the mix. `report` claims the proof.
"""
