"""Exchanging evidence between nodes."""
