import onnx_ir as ir
import pytest

from deploykit.graph.summary import multiply_adds


@pytest.mark.parametrize(
    "node", ["MatMul(x, w)", 'Einsum<equation = "bti,io->bto">(x, w)', 'Einsum<equation = "...i,io->...o">(x, w)']
)
def test_a_product_costs_the_same_however_it_is_written(node):
    model = ir.from_onnx_text(f"""<ir_version: 9, opset_import: ["": 17]>
        net (float[2, T, 3] x, float[3, 5] w) => (float[2, T, 5] y) {{ y = {node} }}""")
    assert multiply_adds(model.graph) == 2 * 3 * 5
