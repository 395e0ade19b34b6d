"""Simulated signals, glitches and noise."""
