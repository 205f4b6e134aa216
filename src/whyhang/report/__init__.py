"""Diagnosis to text. Whatever came from the job stays text."""
