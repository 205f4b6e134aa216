"""What we know of torch, NCCL, drivers and launchers, for live jobs, logs and doctor alike."""
