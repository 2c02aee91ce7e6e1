"""PrototypeMIQP: the provably closest mix of real series.

`explainer` turns a query into a `problem`, whose margins come from the models' `requirements`.
`strategy` solves it: `portfolio` chains the searches below, `solver/` runs the paper's Pyomo model
on what they leave unproved, and the `Verifier` makes sure that the models accept the mix.

=============  ===================================================================================
`rays`         One prototype, with one weight.
`channels`     One prototype for each channel, under trees. `branching` chooses the weights.
`linear`       The same under linear models, and their mixes of several prototypes.
`pairs`        Two prototypes. `polygons` finishes the proof.
`annealing`    More prototypes, with no proof. `active_sets` takes over where there are many.
`bounds`       How far from the optimum those can be.
`warping`      The DTW cost, along one path after another.
`grid`         Whole numbers and steps.
`scan`         Models that have no compiled copy.
=============  ===================================================================================

They share `boxes`, for trees within a range of values, and `qp`, for the best mix in one cell.
"""
