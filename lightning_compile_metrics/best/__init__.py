"""The best moment of each monitored name, the history of a `fit`, and `restore_best`."""
