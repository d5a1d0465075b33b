"""Runs in files, as named arrays and a JSON header."""
