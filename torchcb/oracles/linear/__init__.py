"""Least squares, and the ridge oracles over it."""
