"""A run's folder and state: checkpoints, progress, warm starts, and what it shows while it trains."""
