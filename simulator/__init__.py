"""Priors, waveforms, detectors, glitches and noise, and the conditioning of strain."""
