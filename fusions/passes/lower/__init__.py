"""Passes that rewrite what the target cannot run into what it can."""
