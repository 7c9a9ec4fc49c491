import os

# Thread pools read this once, as their libraries load. So does ONNX Runtime's telemetry client, with its own switch.
os.environ.update(OMP_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
