"""What a stage has logged on this rank."""
