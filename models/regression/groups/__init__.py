"""The algebra of group effects, in the symbols of Bates, Mächler, Bolker and Walker (2015).

η = Xβ + Zb and b = Λu, where u is standard normal and Λ depends on the covariance parameters. W is
the diagonal of the rows' curvatures −∂²ℓ/∂η². A name that ends in t is a transpose. Arrays of rows
or of effects have the draws along their last axis.
"""
