"""Runs a package on the CPU back end, as Core ML would."""
