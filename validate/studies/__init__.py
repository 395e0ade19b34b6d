"""Reproductions of two papers' results, behind `chirpsift study`."""
