"""Saving: built-in classes by name, objects as plain data, and that data on disk."""
