"""Metric state: kept apart per stage and dataloader, reduced across ranks, and updated by optimized code."""
