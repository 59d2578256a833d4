"""Checks on EarlyStopping, ModelCheckpoint and plateau schedulers, and the timing of their reads."""
