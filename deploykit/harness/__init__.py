"""Run an artifact's own program on a device, and measure its accuracy and speed."""
