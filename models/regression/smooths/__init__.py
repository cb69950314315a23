"""How the curves of `s()` choose their smoothness, and how Bayes averages over it.

`penalty.py` is the coefficients' prior at given sds. `expansion.py` takes the rest of a density to be
quadratic in them, which lets `choosing.py` integrate them out and `sampling.py` standardise them.
"""
