"""Simulation shards and the Lightning training job."""
