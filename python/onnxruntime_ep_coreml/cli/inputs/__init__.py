"""Finds the inputs that a command runs a model on."""
