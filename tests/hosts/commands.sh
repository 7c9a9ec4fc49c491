# The commands that each host must get through. The caller defines `deploykit`, `root` and `folder`.
work="$folder/my work"
rm -rf "$work" && mkdir -p "$work" && cd "$work"
PYTHONPATH=$root "$root/.venv/bin/python" -c "
import onnx, pathlib
from tests import graphs
onnx.save(graphs.sequence_model(), 'source.onnx')
graphs.write_sequences(pathlib.Path('calibration'), [40] * 12, seed=1)
graphs.write_sequences(pathlib.Path('evaluation'), [1, 17, 200], seed=2)"
printf 'model = "source.onnx"\n[data]\ncalibration = "calibration"\nevaluation = "evaluation"\n' >deploy.toml

deploykit export deploy.toml -o model.onnx
deploykit quantize model.onnx --calibration calibration -o int8.onnx
deploykit compile int8.onnx -o artifact
deploykit verify artifact --data evaluation
deploykit bench artifact --seconds 0.1 --profile
deploykit build deploy.toml -o built --seconds 0.1
