"""Side channels. Their public home is `simherd.side_channels`."""
