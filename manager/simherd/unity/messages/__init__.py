"""Protobuf classes, written by `protos/generate`."""
