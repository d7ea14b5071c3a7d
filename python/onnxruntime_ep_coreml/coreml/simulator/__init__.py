"""Runs a package on the CPU kernels, as Core ML would."""
