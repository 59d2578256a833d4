"""Keeps each metric's samples apart by stage and dataloader during a Trainer call."""
