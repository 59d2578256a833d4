"""Runs compiled graphs, and verifies them against eager mode."""
