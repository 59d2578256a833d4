"""The callback's entry in a checkpoint."""
