"""The functions that answer questions about a model or a session, or prepare one ahead of time."""
