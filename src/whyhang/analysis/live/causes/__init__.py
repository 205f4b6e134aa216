"""Each file names one kind of bottom: its cause, its places and its suspects."""
