"""The command line's own help and errors, which depend on the releases of typer and click."""

import pytest
import typer.main
from typer.testing import CliRunner

from fedmq.cli import app


def commands(command, words=()):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def test_every_command_has_its_help():
    for words in commands(typer.main.get_command(app)):
        result = CliRunner().invoke(app, [*words, "--help"], catch_exceptions=False)
        assert result.exit_code == 0 and "Usage:" in result.output, words


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["node", "dataset", "show"], "Missing argument"),
        (["federation", "init", "folder"], "Missing option"),
        (["node", "status", "--nonsense"], "No such option"),
        (["node", "plan"], "Usage:"),
    ],
)
def test_a_wrong_command_is_explained(words, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert said in CliRunner().invoke(app, words, catch_exceptions=False).output
