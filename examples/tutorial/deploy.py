import torch
from net import Net
from waves import loader

import deploykit

torch.manual_seed(1)
net = Net()
net.load_state_dict(torch.load("weights.pt"))

with deploykit.record(net, "calibration"):
    for x, _ in loader(64):  # any code of yours that calls the model
        net(x)

result = deploykit.build(
    net, calibration="calibration", data=loader(32), name="waves", outputs=["scores"], limit={"T": 200}
)
print("PASS" if result.passed else "FAIL", result.report)
