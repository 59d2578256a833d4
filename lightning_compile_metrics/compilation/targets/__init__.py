"""Which modules and methods get compiled."""
