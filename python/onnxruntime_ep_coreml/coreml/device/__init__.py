"""Core ML itself, through coremltools: compiling in a child process, loading and planning."""
