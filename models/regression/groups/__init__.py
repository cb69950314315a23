"""The algebra of group effects, in the symbols of Bates, Mächler, Bolker and Walker (2015).

η = Xβ + Zb and b = Λu, where u is standard normal and Λ depends on the covariance parameters. W
holds each row's curvature −∂²ℓ/∂η², a small matrix where effects move several of its density's
arguments. A name that ends in t is a transpose. Arrays have those arguments first, then rows or
effects, and then draws.
"""
