"""Negatives, walks and sessions."""
