"""Compiled copies of tree ensembles and linear models, for proofs and for speed.

`compiler` makes one. It takes off the `wrappers`, has `sklearn_readers`, `booster_readers` or
`ensembles` read what is inside, and follows the `preprocessing` back to the series' own points, if
`steps` shows it to be linear. The result is a `score_model`, whose trees `forest` scores. Whatever
these modules do not list meets a `refusal`.
"""
