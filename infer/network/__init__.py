"""The conditional normalising flow, its coordinates and its model file."""
