"""Machine checks and live trials."""
