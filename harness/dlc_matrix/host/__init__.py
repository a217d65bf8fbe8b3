"""Describes the machine that dlc-matrix runs on: its network settings, secrets, locks and source tree."""
