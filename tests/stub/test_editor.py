from tests.stub.harness import entries, response


def test_each_play_is_a_new_connection_with_a_full_handshake(trainer, launch):
    editor = launch("--editor")
    connections = set()
    for _ in range(3):
        editor.press("play")
        assert trainer.shake_hands().unity_output.rl_initialization_output.name
        assert editor.state() == "playing"
        assert entries(trainer.receive())[0].id == 0
        connections.add(trainer.peers[-1])
        editor.press("stop")
        trainer.answer(response())
        trainer.drain()
        assert editor.state() == "stopped"
    assert len(connections) == 3
    editor.press("exit")
    assert editor.exit_code() == 0


def test_pause_sends_nothing_and_python_can_end_the_play(trainer, launch):
    editor = launch("--editor", "--play")
    editor.press("pause")
    trainer.shake_hands()
    assert [editor.state(), editor.state()] == ["playing", "paused"]
    assert not trainer.has_call()

    editor.press("resume")
    assert editor.state() == "playing"
    assert entries(trainer.receive())
    trainer.answer(response(status=400))
    assert editor.state() == "stopped"
    assert editor.process.poll() is None


def test_play_without_a_trainer_runs_inference_until_stdin_ends(trainer, launch):
    trainer.close()
    editor = launch("--editor", "--play")
    assert editor.state() == "inference"
    editor.process.stdin.close()
    assert editor.state() == "stopped"
    assert editor.exit_code() == 0
