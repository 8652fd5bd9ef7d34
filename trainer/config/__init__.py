"""A run's settings: their schema, and how they are loaded and resolved."""
