"""Generating, evaluating, merging, inspecting and making models, as functions."""
