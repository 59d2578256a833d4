"""Compiles the model part and the optimizer's arithmetic, in place, and reports what happened."""
