"""Reading other programs' logs."""

import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from simherd.diagnosis import logs

_HOSTILE = st.lists(
    st.text() | st.sampled_from(["\x1b", "\x1b[", "\x1b]", "2J", "\x07", "\x9b", "\r", "\u202e"])
).map("".join)


@given(_HOSTILE)
def test_nothing_printable_acts_on_a_terminal(text):
    shown = logs.printable(text)
    assert {c for c in shown if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}
    assert "\u202e" not in shown
    assert logs.printable(shown) == shown


def test_last_lines_fold_repeats_and_cut_long_lines():
    text = "clue\n" + "again\n" * 1000 + "x" * 10_000
    assert logs.last_lines(text).splitlines() == ["clue", "again", "x" * 240 + "..."]


def test_long_log_is_read_at_both_ends(tmp_path):
    log = tmp_path / "Player.log"
    log.write_bytes(b"first\n" + b"\xff filler\n" * 500_000 + b"last\n")
    text = logs.read_log(log)
    assert (text[:6], text[-5:]) == ("first\n", "last\n")
    assert len(text) <= logs.HEAD_BYTES + logs.TAIL_BYTES + 1
    assert logs.read_log(tmp_path) == logs.read_log(tmp_path / "missing") == ""


def test_follower_gives_each_whole_line_once(tmp_path):
    log = tmp_path / "Player.log"
    follower = logs.LogFollower(log)
    assert follower.read_new() == ""
    seen = []
    with log.open("wb", buffering=0) as file:
        for chunk in (b"one\ntw", b"", b"o\nthr\xc3", b"\xa9e\n"):
            file.write(chunk)
            seen.append(follower.read_new())
    assert seen == ["one\n", "", "two\n", "thrée\n"]

    log.write_bytes(b"anew\n")
    assert follower.read_new() == "anew\n"


def test_the_commonest_line_is_a_message_and_not_its_frames():
    entry = "Hit wall {}\nUnityEngine.Debug:Log (object)\nWalker:OnHit ()\nWalker:OnHit ()\n\n"
    assert logs.commonest_line("".join(map(entry.format, range(50)))) == "Hit wall N"
    assert logs.commonest_line(entry.format(7) * 50) == "Hit wall 7"
    assert logs.commonest_line("rare\n" * 2 + "ALSA lib underrun\n" * 500) == "ALSA lib underrun"
