"""From conditioned strain to a posterior."""
