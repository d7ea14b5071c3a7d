"""Reads a model's files and works out its inputs' shapes."""
