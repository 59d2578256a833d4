"""Exact values: routes what is logged, keeps metric states by stage and dataloader, and syncs them across ranks."""
