"""Draws plots, and encodes images, audio and video."""
