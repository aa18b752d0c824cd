"""Attention, reached in steps: the core first, then what surrounds it."""
