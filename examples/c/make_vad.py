"""Write a toy voice detector to the path given. It is set by hand, so that the example needs no audio to train on.

Its state is the noise floor, which falls at once and rises slowly. A frame well above the floor is a voice.
"""

import sys
from pathlib import Path

import onnx

GRAPH = """<ir_version: 9, opset_import: ["": 17]>
vad (float[1, 160] frame, float[1, 1] floor) => (float[1, 1] probability, float[1, 1] next_floor)
<float silence = {1e-8}, float rise = {0.005}, float margin = {3.0}> {
    squares = Mul(frame, frame)
    power = ReduceMean<axes = [1]>(squares)
    audible = Add(power, silence)
    level = Log(audible)
    risen = Add(floor, rise)
    next_floor = Min(risen, level)
    threshold = Add(next_floor, margin)
    excess = Sub(level, threshold)
    probability = Sigmoid(excess)
}"""

path = Path(sys.argv[1])
path.parent.mkdir(parents=True, exist_ok=True)
onnx.save(onnx.parser.parse_model(GRAPH), path)
