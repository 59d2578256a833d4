"""What a checkpoint stores of metrics and logged values: an unfinished training epoch, and the extremes so far."""
