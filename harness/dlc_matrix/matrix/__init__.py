"""From matrix.toml to cells. Pure: the network comes in as a callback."""
