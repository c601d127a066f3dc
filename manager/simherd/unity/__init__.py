"""The ML-Agents wire: messages, images, side channels, versions, the gRPC link and players."""
