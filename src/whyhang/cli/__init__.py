"""One file a command. Wiring only."""
