"""Attention is recognized into one internal operator, and gets its kernel last."""
