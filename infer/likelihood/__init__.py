"""The joint likelihood of a signal and glitches, marginalised over the extrinsic parameters."""
