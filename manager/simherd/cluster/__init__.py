"""Collectors on Ray. Imported only for `--ray`."""
