import re

import pytest
from support.programs import ROOT

MODEL_COMMANDS = ["eval", "generate", "export"]


def test_version_and_overview(braise):
    assert re.fullmatch(r"braise \d+\.\d+\.\d+\n", braise("--version").stdout)
    assert braise().stdout == braise("--help").stdout
    assert "braise run quickstart" in braise().stdout


@pytest.mark.parametrize("command", ["run", *MODEL_COMMANDS])
def test_the_manual_has_every_option(braise, command):
    options = re.findall(r"^  (--[a-z-]+)", braise(command, "--help").stdout, re.MULTILINE)
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert "--json" in options
    assert [option for option in options if not re.search(f"`{option}[ `]", manual)] == []


def test_overrides_arrive_untouched_and_options_go_anywhere(braise):
    words = ["quickstart", "+a=[1,2]", "++b='[[11]]'", "~trainer.max_steps", "run.name=run"]
    outputs = [
        braise(*arguments).stdout
        for arguments in (
            ["--json", "config", *words],
            ["config", "--json", *words],
            ["config", *words[:2], "--json", *words[2:]],
            ["config", "--json", "--", *words],
        )
    ]
    configuration = braise.json("config", *words)
    assert outputs == [braise("config", *words, "--json").stdout] * 4
    values = {**configuration, **configuration["recipes"]}
    assert (values["a"], values["b"], values["run"]["name"]) == ([1, 2], "[[11]]", "run")
    assert "max_steps" not in values["trainer"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnu"], "did you mean `braise run`"),
        (["data"], "`braise data prepare`"),
        (["--json"], "a command is needed"),
        (["run", "quickstart", "--dryrun"], "did you mean --dry-run"),
        (["run", "quickstart", "--fresh=false"], "--fresh takes no value"),
        (["generate", "x", "--prompt"], "--prompt needs a value"),
        (["generate", "x", "--seed", "1", "--seed=2"], "more than once"),
        (["generate", "x", "--top-k", "1.5"], "--top-k must be a whole number"),
        (["generate", "x", "--temperature", "nan"], "--temperature must be a number"),
        (["generate", "x", "--top-p", "2"], "at most 1"),
        (["generate", "x", "--raw", "--system", "s"], "cannot go with"),
        (["eval"], "name a run or a model"),
        (["eval", "x", "model.seed=1"], "options, not overrides"),
        (["export", "."], "is not the folder of a run"),
        (["export", "absent"], "no folder or run named absent"),
    ],
)
def test_mistakes(braise, tmp_path, words, message):
    result = braise(*words, status=2)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert result.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_messages_cannot_drive_the_terminal(braise):
    assert "'\\x1b[2J'" in braise.refuses("\x1b[2J")
