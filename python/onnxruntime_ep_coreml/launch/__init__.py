"""Runs an unchanged script on the provider: `script` starts it, and `recording` works in its processes."""
