"""Passes that clear away what exporters leave behind."""
