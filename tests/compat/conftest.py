import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_script(tmp_path):
    """Runs this text under `simherd run`, in a process of its own, as the hook is for good."""

    def run(text, *arguments, flags=(), code=0):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        command = [
            sys.executable,
            "-Pm",
            "simherd",
            "run",
            *flags,
            "script.py",
            *map(str, arguments),
        ]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    return run
