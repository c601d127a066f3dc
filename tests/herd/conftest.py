import pytest

pytest.register_assert_rewrite("tests.herd.driving")


@pytest.fixture(scope="module", autouse=True)
def _children_share_bytecode(tmp_path_factory):
    """These tests start hundreds of interpreters, and CI images often turn the cache off."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        yield
