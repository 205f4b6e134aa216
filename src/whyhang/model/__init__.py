"""Frozen types, and the versioned file format."""
