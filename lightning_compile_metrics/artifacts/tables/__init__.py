"""Collects logged rows into tables."""
