"""Opens sessions on the provider: its registration, its options, and the way to a session's core."""
