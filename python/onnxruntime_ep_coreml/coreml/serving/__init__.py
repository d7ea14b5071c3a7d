"""Chooses between Core ML and the CPU back end for each run."""
