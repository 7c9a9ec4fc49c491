from tests.artifact.conftest import head, tagger_file, tagger_for  # noqa: F401
