"""From files to token ids with an answer mask."""
