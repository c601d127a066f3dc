"""A headless player that behaves on the wire as a Unity ML-Agents build does."""
