"""The reference fit, and the summary of the data that conditions the network."""
