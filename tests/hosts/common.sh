# What the hosts' scripts share. Its argument is the folder to work in.
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
folder=$(realpath -m "$1")

# install_packages FOLDER PIP_OPTIONS...: deploykit's dependencies, for another machine.
install_packages() {
    "$root/.venv/bin/python" -c "
import tomllib
print(*tomllib.load(open('$root/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >"$folder/requirements.txt"
    "$root/.venv/bin/pip" install --quiet --python-version 3.11 --only-binary :all: --target "$@" \
        --constraint "$root/requirements-dev.txt" --requirement "$folder/requirements.txt"
}

# Enters a new folder that holds a small LSTM, its samples and its recipe.
write_model() {
    rm -rf "$folder/my work" && mkdir "$folder/my work" && cd "$folder/my work"
    PYTHONPATH=$root "$root/.venv/bin/python" -c "
import onnx, pathlib
from tests import graphs
onnx.save(graphs.sequence_model(), 'source.onnx')
graphs.write_sequences(pathlib.Path('calibration'), [40] * 12, seed=1)
graphs.write_sequences(pathlib.Path('evaluation'), [1, 17, 200], seed=2)"
    printf 'model = "source.onnx"\n[data]\ncalibration = "calibration"\nevaluation = "evaluation"\n' >deploy.toml
}
