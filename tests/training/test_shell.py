"""Ways in which a shell can start the command."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")


def run_in_bash(arguments, folder):
    command = ["bash", "-c", f'"$0" -m simherd {arguments}', sys.executable]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_a_closed_stdout_is_no_failure(project):
    ended = run_in_bash("check config.yaml >&-", project.folder)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_piped_config_reaches_the_trainer(tmp_path):
    ended = run_in_bash("learn <(echo 'default_settings: {trainer_type: nope}')", tmp_path)
    assert ended.returncode == 2
    assert "nope" in ended.stderr


def test_ctrl_c_during_the_imports_prints_no_traceback(tmp_path):
    (tmp_path / "psutil.py").write_text("raise KeyboardInterrupt")  # Found first, with -m.
    ended = run_in_bash("learn --version", tmp_path)
    assert (ended.returncode, ended.stderr) == (130, "")
