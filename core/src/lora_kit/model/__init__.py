"""A loaded model, and loading one: whole, sharded (fsdp) or split by tensor (tp)."""
