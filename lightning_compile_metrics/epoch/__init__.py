"""What a stage has logged, and how that becomes the same values on every rank."""
