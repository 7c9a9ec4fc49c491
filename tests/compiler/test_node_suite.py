import pytest

from tests.compiler import node_suite
from tests.compiler.node_suite import PASSED, REFUSED


@pytest.mark.slow
def test_each_case_passes_or_is_refused_and_the_listed_ones_pass():
    verdicts = node_suite.run_cases(node_suite.operator_cases())
    assert {name: verdict for name, verdict in verdicts.items() if verdict not in (PASSED, REFUSED)} == {}
    passing = {name for name, verdict in verdicts.items() if verdict == PASSED}
    assert set(node_suite.MUST_PASS.read_text().split()) - passing == set()


def test_the_docs_follow_from_the_list():
    assert node_suite.DOCS.read_text().endswith(node_suite.listing(set(node_suite.MUST_PASS.read_text().split())))
