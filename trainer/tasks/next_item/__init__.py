"""Rows that hold a query and the item that was taken next."""
