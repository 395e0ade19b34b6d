"""Results: their summary, files, plots and report."""
