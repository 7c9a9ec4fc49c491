"""Put what a checkpoint holds into the user's module, and run no code from the file."""
