"""What a logged value is, what it is called, and when Lightning and the loggers get it."""
