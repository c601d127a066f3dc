"""Supervision of worker processes. Blind to what runs in them."""
