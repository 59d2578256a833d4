"""The optimizer's step, for `compile_optimizer=True`."""
