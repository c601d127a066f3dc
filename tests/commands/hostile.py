"""Text from a simulator that HTML, rich and matplotlib would each take for markup."""

HOSTILE = "<img src=x onerror=alert(1)> [red]$\\frac$"
