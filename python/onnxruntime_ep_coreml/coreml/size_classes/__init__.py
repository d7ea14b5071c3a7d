"""Chooses the larger sizes that a run is padded to, so that varying sizes share a few Core ML programs."""
