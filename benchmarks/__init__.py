"""Speed and memory, against the usual stack. See docs/performance.md."""
