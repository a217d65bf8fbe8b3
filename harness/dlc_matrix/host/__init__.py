"""What the caller's machine provides: its engine, network settings and source tree."""
