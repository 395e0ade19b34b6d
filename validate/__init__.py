"""Validation against known answers: P-P campaigns, cross-checks with bilby, the IMR test and published results."""
