"""Adaptive importance sampling of any likelihood under a standard normal prior."""
