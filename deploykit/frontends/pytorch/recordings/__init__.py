"""What `deploykit.record` keeps of a module's calls."""
