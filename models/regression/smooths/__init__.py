"""How the curves of `s()` choose their smoothness, and how Bayes averages over it.

`penalty.py` is the coefficients' prior at given sds. `expansion.py` takes the rest of a density
to be quadratic in them, so `choosing.py` can integrate them out and a sampler standardise them.
"""
