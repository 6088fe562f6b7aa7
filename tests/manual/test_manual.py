"""Runs the commands of the README and the tutorials as written, and checks what the manual quotes."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support.models import TEMPLATE, save_tiny_llama
from support.programs import BIN, ROOT, json_lines, read_metrics, write_json_lines
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return "".join(found)


def problems(count):
    return [{"question": f"What is {number} times 3?", "answer": f"{3 * number}."} for number in range(count)]


def save_stand_in(folder):
    """A folder is preferred to the Hub's model of the same name."""
    letters = ["</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(letters[:2])
    save_tiny_llama(folder, max_position_embeddings=2048, bos_token_id=None, eos_token_id=0)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


@pytest.fixture
def follow(tmp_path):
    """Runs a page's shell blocks in a folder that stands for the clone."""
    tools = tmp_path / ".tools"  # With no scheduler's client, so that nothing is asked of a real cluster.
    tools.mkdir()
    for name in ("head", "tail"):
        (tools / name).symlink_to(shutil.which(name))

    def follow(page, stand_ins=True):
        env = os.environ | {"PATH": str(tools), "OMP_NUM_THREADS": "1"}
        shorten = ""
        if stand_ins:
            env["HF_HUB_OFFLINE"] = "1"
            shorten = '[ "$*" != "run quickstart" ] || set -- "$@" trainer.max_steps=31\n'
            # A stand-in's likeliest tokens are so close that bf16 would choose others.
            shorten += '[ "$1 $2" != "run fine-tuning/lora" ] || set -- "$@" trainer.precision=32\n'
            save_stand_in(tmp_path / MODEL)
        (tmp_path / "braise").write_text(f'#!/bin/sh\n{shorten}exec "{BIN}/braise" "$@"\n')
        (tmp_path / "braise").chmod(0o755)
        command = [shutil.which("bash"), "-eux", "-c", blocks(page, "sh")]
        result = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, errors="replace"
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return follow


@pytest.mark.parametrize("stand_ins", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_readme(follow, tmp_path, stand_ins):
    write_json_lines(tmp_path / "my.jsonl", problems(12))
    assert "A sample:" in follow("README.md", stand_ins)
    assert (tmp_path / "results/lora/model/model.safetensors").exists()


@pytest.mark.parametrize("stand_ins", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_fine_tuning_tutorial(follow, tmp_path, monkeypatch, capsys, stand_ins):
    output = follow("docs/fine-tuning.md", stand_ins)
    before, after = map(float, re.search(r"([\d.]+) untuned, ([\d.]+) at step", output).groups())
    assert after < before
    rewards = [float(text) for text in re.findall(r"^reward ([\d.]+)", output, re.M)]
    assert stand_ins or rewards == [1, 0]

    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("docs/fine-tuning.md", "python"), names)
    assert [float(text) for text in capsys.readouterr().out.split()] == rewards
    lines = json_lines((tmp_path / "answers.jsonl").read_text())
    ours = [line["completion"] for line in lines]
    for model in ("merged", "adapted"):
        assert [names["answer"](names[model], line["prompt"]) for line in lines[:40]] == ours[:40]
    untuned = names["adapted"].unload()
    assert [names["answer"](untuned, line["prompt"]) for line in lines[40:]] == ours[40:]


@pytest.mark.parametrize("stand_ins", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_post_training_tutorial(follow, tmp_path, stand_ins):
    follow("docs/post-training.md", stand_ins)
    for name, figure in {"dpo": "val_accuracy", "grpo": "val_reward"}.items():
        outcome = json.loads((tmp_path / "results" / name / "outcome.json").read_text())
        assert outcome["figures"][figure] >= outcome["baseline"][figure] + (0 if stand_ins else 0.2)


def test_the_pre_training_tutorial(follow, tmp_path):
    (tmp_path / "corpus").mkdir()
    for page in PAGES[:12]:
        (tmp_path / "corpus" / f"{page.stem}-text.txt").write_text(page.read_text())
    follow("docs/pre-training.md")
    metrics = read_metrics(tmp_path / "results/small")
    assert metrics[-1]["val_loss"] < metrics[0]["loss"] - 1


def test_the_page_on_planning(follow):
    assert "The best layouts" in follow("docs/planning.md")


def test_troubleshooting_quotes_messages_that_exist():
    source = re.sub(r'"\s*\n\s*"', "", "".join(path.read_text() for path in ROOT.glob("src/**/*.cpp")))
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 10
    assert [message for message in quoted if message not in source] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("[bst]*/**/README.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_manual_stays_short():
    written = [page for page in PAGES if page.name != "keys.md"]  # That page is generated.
    assert sum(len(page.read_text().split()) for page in written) < 25_000


def test_every_page_that_the_source_cites_exists():
    files = [path for folder in ("src", "scripts", "recipes") for path in (ROOT / folder).rglob("*")]
    cited = {
        (str(path.relative_to(ROOT)), page)
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
        for page in re.findall(r"docs/[\w-]+\.md", path.read_text(errors="replace"))
    }
    assert len(cited) > 10
    assert sorted((source, page) for source, page in cited if not (ROOT / page).exists()) == []
