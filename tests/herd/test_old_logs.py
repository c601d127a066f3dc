"""The logs of ended simulators take a bounded amount of disk."""

from simherd.herd.old_logs import archive_log


def numbers(folder):
    return sorted(int(path.name.split(".")[1]) for path in folder.glob("Player-1.*.log"))


def test_the_first_and_the_latest_stay_under_the_names_that_were_reported(tmp_path):
    log = tmp_path / "Player-1.log"
    others = [tmp_path / name for name in ("Player-11.9.log", "Player-1-output.9.log")]
    for other in others:
        other.touch()
    for number in range(1, 201):
        log.write_text(str(number))
        assert archive_log(log).name == f"Player-1.{number}.log"
    assert numbers(tmp_path) == [1, 2, 3, *range(171, 201)]
    assert all((tmp_path / f"Player-1.{n}.log").read_text() == str(n) for n in numbers(tmp_path))
    assert all(other.exists() for other in others)


def test_fewer_stay_if_they_are_large(tmp_path):
    log = tmp_path / "Player-1.log"
    for _ in range(10):
        with log.open("wb") as file:
            file.truncate(20 << 20)
        archive_log(log)
    assert numbers(tmp_path) == [1, 2, 3, 8, 9, 10]


def test_a_log_whose_folder_is_gone_keeps_its_path(tmp_path):
    log = tmp_path / "gone" / "Player-1.log"
    assert archive_log(log) == log
