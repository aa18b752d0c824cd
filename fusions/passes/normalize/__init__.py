"""Passes that put a model in the form that all others expect."""
