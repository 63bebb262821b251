"""Damaged files in a run's directory and a study's, and clocks that are wrong."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import fedmq
from fedmq import ConfigError, Experiment, RoundError
from fedmq.researcher.client import attempts, unfinished
from fedmq.researcher.client.record import Record
from support import bits
from support.commands import cli
from support.plans import Net

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*starts afresh")]

YEAR = 366 * 86_400


class Frozen(Net):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model


def damage(path):
    """A digit of a text becomes another, so that it still parses. A bundle has one bit flipped."""
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    at = (
        middle
        if content.startswith(b"fedmq-bundle")
        else next(i for i in range(middle, 0, -1) if content[i] in b"2468")
    )
    content[at] ^= 1
    path.unlink()
    path.write_bytes(content)


def test_what_can_be_made_again_is_and_the_rest_is_named_with_what_to_do(cohort, tmp_path):
    (tmp_path / "words").write_text("2468" * 10)
    run, cohort = tmp_path / "run", cohort.only("lyon")

    def opened():
        options = {"scaffold": True, "server_optimizer": fedmq.optim.FedAvgM(), "keep_every": 1, "holdout": 0.3}
        return Experiment(Frozen(), cohort, run, assets={"words": tmp_path / "words"}, **options)

    (experiment := opened()).run(2)
    experiment.evaluate()
    experiment.fork(tmp_path / "first fork")
    history, model = experiment.history, bits(experiment.model())
    words = next(path for path in run.glob("assets.d/**/*") if path.is_file())
    names = ("run.json", "setup.bin", "history.jsonl", "plan.py", "assets", "fixed", "layout", "forked.json")
    whole = {path: path.read_bytes() for path in (words, *(run / name for name in names))}
    for path in whole:
        damage(path)
    assert "Run " in cli("run", "show", run)
    with pytest.raises(ConfigError, match="plan.py was changed or damaged.*script again"):
        Experiment.resume(run, cohort._federation)
    experiment = opened()
    assert experiment.history.equals(history) and bits(experiment.model()) == model
    experiment.run(3)
    assert [path.name for path, was in whole.items() if not path.read_bytes().startswith(was)] == ["forked.json"]

    damage(run / "evaluations.json")
    with pytest.raises(ConfigError, match="evaluations.json is damaged. Call `evaluate` again"):
        cli("run", "report", run)
    experiment.evaluate()
    cli("run", "report", run)

    shutil.copytree(run, backup := tmp_path / "backup")
    damage(run / "rounds" / "3.weights")
    for use in (lambda: opened().run(4), opened().model, opened().evaluate, lambda: opened().fork(tmp_path / "no")):
        with pytest.raises(ConfigError, match=r"3.weights is damaged. Restore it.*fork\(directory, round=...\)"):
            use()
    opened().fork(tmp_path / "earlier", round=2).run(3)
    shutil.copy(backup / "rounds" / "3.weights", run / "rounds")
    damage(run / "rounds" / "3.server")
    with pytest.raises(ConfigError, match=r"3.server is damaged.*fork\(directory, afresh=True\)"):
        opened().run(4)
    opened().fork(tmp_path / "afresh", afresh=True).run(4)
    shutil.copy(backup / "rounds" / "3.server", run / "rounds")

    for name in ("run.json", "history.jsonl"):
        shutil.copy(run / name, backup)
        damage(run / name), damage(run / f"{name}.spare")
        with pytest.raises(ConfigError, match=f"{name} is damaged, and so is its spare copy. Restore it"):
            opened()
        shutil.copy(backup / name, run)
    (run / "history.jsonl.spare").unlink()
    (experiment := opened()).run(4)
    (run / "history.jsonl").write_bytes(bytes((run / "history.jsonl").stat().st_size))
    assert opened().history.equals(experiment.history)


def test_a_studys_damaged_files_are_made_again(cohort, tmp_path):
    def script():
        return cohort.only("lyon").study(tmp_path, title="Heart", columns=["a"]).describe()

    first = script()
    for path in (tmp_path / "study.json", *tmp_path.glob("totals/*"), *tmp_path.glob("calls/*")):
        damage(path)
    with pytest.raises(ConfigError, match="is damaged. Run the study's script again"):
        cli("study", "report", tmp_path)
    assert script().equals(first)
    assert Record(tmp_path).outset().terms.title == "Heart" and len(Record(tmp_path).calls()) == 1


def test_a_run_that_another_process_cancels_with_a_wrong_clock_stops_and_can_be_continued(open_lab, tmp_path):
    experiment = Experiment(Net(), open_lab(approval=False).cohort(), tmp_path / "run")
    for number, ahead in ((2, YEAR), (4, -YEAR)):
        rounds = experiment.rounds(number)
        while next(rounds).round < number - 1:
            pass
        script = (
            f"import time; now = time.time_ns(); time.time_ns = lambda: now + {ahead} * 10**9\n"
            "from fedmq.researcher.training.run_directory import RunDirectory\n"
            f"RunDirectory({str(tmp_path / 'run')!r}).mark_cancelled()"
        )
        subprocess.run([sys.executable, "-c", script], check=True)
        pytest.raises(RoundError, next, rounds).match("cancelled")
        experiment.cancel()
        experiment.run(number)
    assert attempts.stored_number(tmp_path / "run" / "attempt") > time.time_ns() and len(experiment.history) == 4


def test_an_unfinished_call_outlives_a_clock_that_jumps_but_not_thirty_days_of_other_calls(tmp_path):
    with suppress(KeyboardInterrupt), unfinished.folder(tmp_path, "killed") as killed:
        (killed / "totals").mkdir()
        (killed / "totals" / "tree").touch()
        raise KeyboardInterrupt
    (tmp_path / "unfinished" / "empty").mkdir()
    for days, stays in ((["1999-01-01"], True), ([f"1999-01-{day:02}" for day in range(1, 32)], False)):
        (killed / "idle").write_text("\n".join(days))
        for _ in range(40):
            with unfinished.folder(tmp_path, "other"):
                pass
        assert list((tmp_path / "unfinished").iterdir()) == ([killed] if stays else [])
