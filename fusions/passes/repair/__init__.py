"""Exact restatements of the forms that a kernel gets wrong. The profiles say which, and when."""
