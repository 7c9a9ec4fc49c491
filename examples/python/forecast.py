"""Forecast power demand where there is numpy and no deploykit: forecast.py ARTIFACT DEMAND..."""

import sys

import numpy as np

sys.path.insert(0, f"{sys.argv[1]}/python")
import power_binding

stream = power_binding.load().stream()
history = np.array(sys.argv[2:], np.float32).reshape(1, -1, 1)
forecast = stream.step({"demand": history})["forecast"][:, -1:]

# Look ahead on a copy, which feeds on its own forecasts. The stream itself still waits for the real next hour.
ahead = stream.copy()
for hour in range(1, 4):
    print(f"in {hour} h: {forecast.item():.4f}")
    forecast = ahead.step({"demand": forecast})["forecast"]
