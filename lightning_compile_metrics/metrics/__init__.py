"""Metric state: kept apart per stage and dataloader, pooled across ranks, and updated by fast kernels."""
