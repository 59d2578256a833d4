"""Sampler padding for evaluation steps that gather their batch from all ranks. `loop/padding.py` has the usual case."""
