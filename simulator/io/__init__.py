"""Reading and writing strain, spectra and tables."""
