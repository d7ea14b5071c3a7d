"""Tries every MIL op that a package can hold on this machine's Core ML."""
