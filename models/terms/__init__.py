"""The terms that a regression's predictors are made of."""
