"""Exact mode: importance sampling of the joint likelihood, with the network's posterior as the initial proposal."""
