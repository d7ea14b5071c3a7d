"""The .mlpackage format: writing, reading and verifying it."""
