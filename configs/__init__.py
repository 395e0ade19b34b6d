"""Shipped priors and training configs."""
