"""The Core ML side: packages, their checks, and what runs them. Most modules here import coremltools."""
