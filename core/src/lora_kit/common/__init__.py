"""Errors, files, hashing, progress and devices: what every layer needs."""
