"""Benchmarks of the provider, and the models that they run."""
