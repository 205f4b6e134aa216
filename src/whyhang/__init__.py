"""Says whether a PyTorch job is hung or slow, who holds it up, at which line, and why."""
