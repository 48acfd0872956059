"""Plans, live adapters, their files and merging."""
