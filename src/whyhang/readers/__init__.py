"""Bytes to model. Nothing that is read is trusted."""
