"""What a process has one of: the background thread, and its state after a fork."""
