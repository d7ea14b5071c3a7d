"""The folder of packages and compiled models that processes share."""
