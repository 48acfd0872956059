"""A loaded base, in parts that each own their state: the module and its passes, its tokens, and its placement."""
