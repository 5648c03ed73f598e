import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes exactly as given, and returns the path."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
