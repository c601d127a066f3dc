"""Evidence in, `Cause` out. Loads no numeric library, so that it works when those are broken."""
