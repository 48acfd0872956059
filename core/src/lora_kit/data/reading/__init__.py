"""Data files and Hub data sets to rows, and rows to conversations."""
