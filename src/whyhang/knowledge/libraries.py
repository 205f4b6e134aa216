"""What whyhang knows of each library."""

LOGGING_PACKAGES = frozenset(
    {"wandb", "tqdm", "tensorboard", "tensorboardX", "mlflow", "clearml", "comet_ml", "sentry_sdk"}
)
"""The packages that only report on a job. Training goes on when a thread of theirs fails."""
