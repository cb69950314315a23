"""Predictive distributions, and the tables made of them."""
