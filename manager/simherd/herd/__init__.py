"""Supervises worker processes, without knowing what runs in them."""
