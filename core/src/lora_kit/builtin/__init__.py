"""Plugins that ship with core. Like any other, they use only its public surface."""
