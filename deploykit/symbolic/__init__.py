"""Dynamic dimensions: one algebra, for the graph passes and the compiler alike."""
