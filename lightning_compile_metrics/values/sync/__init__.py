"""Reduces what the ranks have logged to the same values on every rank."""
