"""Run-time sizes: one algebra, for the graph passes and the compiler alike."""
