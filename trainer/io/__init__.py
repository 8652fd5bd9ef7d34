"""Addresses, files on any store, and locks."""
