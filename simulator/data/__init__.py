"""Strain, spectra, frequency grids and conditioning."""
