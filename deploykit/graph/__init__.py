"""Reading, analysing and rewriting ONNX graphs, for every stage."""
