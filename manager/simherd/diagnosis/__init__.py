"""Turns evidence into a `Cause`. It loads no numeric library, so it works when those are broken."""
