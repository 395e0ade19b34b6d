"""Checks that decide whether a result is reliable."""
