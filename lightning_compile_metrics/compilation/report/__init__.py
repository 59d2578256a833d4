"""The compile report."""
