from nmsparse.cli import progress


def test_a_log_gets_the_time_left_once_a_minute_judged_from_this_runs_work(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress_bars() as on_step:
        for done in range(90, 101):  # resumed at 90, with 20 seconds a step
            on_step("Pruning", done, 100)
            now[0] += 20
    lines = [
        f"Pruning: {done}/100, 0:0{left} left" for done, left in ((93, "2:20"), (96, "1:20"), (99, "0:20"))
    ]
    assert capsys.readouterr().err.splitlines() == lines
