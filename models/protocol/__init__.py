"""All that inference knows of a model.

A `Model` bound to data is a `Problem`. That offers a `Density` to maximise, a plan for sampling,
and `Rows` to predict. Parameters travel as arrays θ of shape (draws, layout.size).
"""
