"""With any template, each part of a chat is learned, shown to the model or refused by name."""

import datetime
import os
import random

import pytest
from support.templates import (
    CHATML,
    TRL_TEMPLATES,
    check_rows,
    learned_runs,
    save_tokenizer,
    transformers_text,
    words_in,
)
from support.text import Driver, DriverError

PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "A."}},
    "required": ["a"],
}
TOOLS = [
    {"type": "function", "function": {"name": "tool1x", "description": "doc1x", "parameters": PARAMETERS}}
]
SYSTEM = {"role": "system", "content": "sys1x"}


def ask(number):
    return {"role": "user", "content": f"ask{number}x"}


def say(number, **fields):
    return {"role": "assistant", "content": f"say{number}x", **fields}


def think_and_say(number):
    return say(number, content=f"<think>\nwhy{number}x\n</think>\n\nsay{number}x")


def call(number, **fields):
    function = {"name": "tool1x", "arguments": {"a": f"arg{number}x"}}
    return (
        say(
            number,
            content="",
            tool_calls=[{"id": f"call{number:05}", "type": "function", "function": function}],
        )
        | fields
    )


def result(number):
    return {"role": "tool", "name": "tool1x", "tool_call_id": f"call{number:05}", "content": f"out{number}x"}


CHATS = {
    "plain": ([ask(1), say(1), ask(2), say(2)], None),
    "system": ([SYSTEM, ask(1), say(1), ask(2), say(2)], None),
    "reasoning": ([ask(1), think_and_say(1), ask(2), think_and_say(2)], None),
    "reasoning field": (
        [ask(1), say(1, reasoning_content="why1x"), ask(2), say(2, reasoning_content="why2x")],
        None,
    ),
    "tools": ([ask(1), call(1), result(1), say(2)], TOOLS),
}


@pytest.fixture
def today():
    with Driver(env={**os.environ, "BRAISE_CHAT_DATE": datetime.date.today().isoformat()}) as running:
        yield running


def opened(driver, folder, template, **changes):
    judge = save_tokenizer(folder, template)
    return judge, driver("open", name=folder, **changes)["stop"]


def test_every_template_of_trl(today, tmp_path):
    paths = sorted(TRL_TEMPLATES.glob("*.jinja"))
    assert len(paths) > 100
    for path in paths:
        judge, stops = opened(today, tmp_path / path.stem, path.read_text())
        for kind, (messages, tools) in CHATS.items():
            theirs = transformers_text(judge, messages, tools=tools)
            loses_nothing = theirs is not None and set(words_in([messages, tools])) <= set(words_in(theirs))
            try:
                rows = today("chat", messages=messages, tools=tools)
            except DriverError as error:
                assert not loses_nothing and kind not in ("plain", "reasoning"), (path.stem, kind, str(error))
                assert "leaves out" in str(error) or "rejects this chat" in str(error), (
                    path.stem,
                    str(error),
                )
                continue
            check_rows(judge, stops, rows, messages, tools)
            # One that reads reasoning only from a field puts an empty thought before the content's.
            # One with marks of its own gets the reasoning between those, and Gemma 4's are tested below.
            moved = kind == "reasoning" and "<think>" not in judge.decode(rows[-1]["ids"])
            if not loses_nothing or moved or "<|channel>" in path.read_text():
                continue
            if not (kind == "reasoning" and theirs.count("</think>") > 2):
                ours = judge.decode(rows[-1]["ids"])
                assert ours in (theirs, theirs + judge.decode(rows[-1]["ids"][-1])), (path.stem, kind)


def random_template(draw):
    """Its parts are those of released templates, in any combination."""
    content = draw.choice(
        [
            "m.content",
            "m.content | trim",
            "m.content.split('</think>')[-1]",
            "m.content if loop.last else m.content.split('</think>')[-1]",
            "('<think>' ~ m.thinking ~ '</think>' if m.thinking and loop.last else '') ~ m.content",
            "('' if m.tool_calls else m.content)",
            "m.content[:4] if m.role == 'assistant' and loop.index == 4 else m.content",
        ]
    )
    calls = draw.choice(
        [
            "''",
            "m.tool_calls | default([]) | map(attribute='function') | map('tojson') | join",
            "(m.tool_calls[0].function | tojson if m.tool_calls else '')",
            "(m.tool_calls[0].function.name + m.tool_calls[0].function.arguments if m.tool_calls else '')",
        ]
    )
    opening = draw.choice(["'<|open|>' ~ ROLE ~ '\\n'", "'### ' ~ ROLE ~ ':\\n'"])
    ending = draw.choice(
        [
            "'<|shut|>\\n'",
            "eos_token",
            "'\\n\\n'",
            "('' if loop.last and not add_generation_prompt else '<|shut|>')",
        ]
    )
    turn = f"{opening.replace('ROLE', 'm.role')} ~ ({content}) ~ ({calls}) ~ {ending}"
    skipped = draw.choice(["", "", " if m.role != 'system'", " if m.role != 'tool'"])
    loop = draw.choice(
        [
            "{% for m in messages SKIP %}{{ TURN }}{% endfor %}",
            "{% set ns = namespace(text='') %}{% for m in messages SKIP %}{% set ns.text = ns.text ~ TURN %}"
            "{% endfor %}{{ ns.text }}",
        ]
    )
    tools = draw.choice(
        ["", "{% if tools %}{{ tools | tojson }}{% endif %}", "{% for t in tools %}{{ t }}{% endfor %}"]
    )
    prompt = "{% if add_generation_prompt %}{{ " + opening.replace("ROLE", "'assistant'") + " }}{% endif %}"
    return tools + loop.replace("SKIP", skipped).replace("TURN", turn) + prompt


def random_chat(draw):
    messages = [SYSTEM] if draw.random() < 0.3 else []
    tools = TOOLS if draw.random() < 0.3 else None
    for number in range(0, 10 * draw.randint(1, 3), 10):
        messages.append(ask(number))
        if tools and draw.random() < 0.7:
            asked = call(number + 1, content=draw.choice(["", "", f"say{number + 1}x"]))
            asked["tool_calls"] += call(number + 2)["tool_calls"] if draw.random() < 0.2 else []
            messages += [asked, result(number + 1)]
        answers = [
            say(number),
            say(number),
            think_and_say(number),
            say(number, reasoning_content=f"why{number}x"),
        ]
        messages.append(draw.choice(answers))
    return messages, tools, [draw.random() < 0.8 for _ in messages[:-1]] + [True]


def test_marker_words_in_random_chats_and_templates(today, tmp_path):
    draw = random.Random(0)
    released = sorted(TRL_TEMPLATES.glob("*.jinja"))
    read = 0
    for number in range(120):
        template = random_template(draw) if number % 3 else draw.choice(released).read_text()
        judge, stops = opened(today, tmp_path / str(number), template)
        for _ in range(12):
            messages, tools, learned = random_chat(draw)
            try:
                rows = today("chat", messages=messages, tools=tools, learned=learned)
            except DriverError as error:
                assert "leaves out" in str(error) or "rejects this chat" in str(error), (template, str(error))
                theirs = transformers_text(judge, messages, tools=tools) or ""
                assert not set(words_in([messages, tools])) <= set(words_in(theirs)), (
                    template,
                    messages,
                    str(error),
                )
                continue
            check_rows(judge, stops, rows, messages, tools, learned)
            read += 1
    assert read > 600


@pytest.mark.parametrize(
    "name", ["qwen3", "deepseek_r1_distill", "gptoss", "glm4moe", "gemma4", "mistral_7b_v0_3"]
)
def test_an_answer_in_a_row_of_its_own_follows_its_prompt_at_inference(today, tmp_path, name):
    judge, _ = opened(today, tmp_path, (TRL_TEMPLATES / f"{name}.jinja").read_text())
    kind = {"gptoss": "reasoning field", "gemma4": "reasoning field", "mistral_7b_v0_3": "system"}.get(
        name, "reasoning"
    )
    messages = CHATS[kind][0]
    rows = today("chat", messages=messages)
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for at, row in zip(answers, rows, strict=True):
        ((before, _, _),) = learned_runs(judge, row)
        asked = {"enable_thinking": True} if name == "gemma4" else {}
        assert before == transformers_text(judge, messages[:at], add_generation_prompt=True, **asked)


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "mistral_medium_3_5_v2"])
def test_reasoning_in_tags_goes_between_a_templates_own_marks(today, tmp_path, name):
    judge, _ = opened(today, tmp_path, (TRL_TEMPLATES / f"{name}.jinja").read_text())
    in_field = today("chat", messages=[ask(1), say(1, reasoning_content="why1x")])
    assert today("chat", messages=[ask(1), think_and_say(1)]) == in_field
    ((_, text, _),) = learned_runs(judge, in_field[0])
    assert words_in(text) == ["why1x", "say1x"] and "<think>" not in text


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10"])
def test_a_plain_answer_of_gemma_4_follows_its_prompt_at_inference(today, tmp_path, name):
    """The prompt of the larger models ends with an empty thought, which their history lacks."""
    judge, _ = opened(today, tmp_path, (TRL_TEMPLATES / f"{name}.jinja").read_text())
    messages = CHATS["system"][0]
    runs = [run[:2] for row in today("chat", messages=messages) for run in learned_runs(judge, row)]
    assert runs == [
        (transformers_text(judge, messages[: 2 * number], add_generation_prompt=True), f"say{number}x<turn|>")
        for number in (1, 2)
    ]


def test_reasoning_turns_on_a_switch_that_it_needs_unless_the_user_set_it(today, tmp_path):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n", "assistant\n{{ '<think>' if thinking else '</think>' }}"
    )
    judge, _ = opened(today, tmp_path, template)
    messages = [ask(1), think_and_say(1)]
    ((before, text, _),) = learned_runs(judge, today("chat", messages=messages)[0])
    assert (before[-8:], text) == ("\n<think>", "\nwhy1x\n</think>\n\nsay1x<|shut|>")
    assert "Turn thinking on" in today.refuses("chat", messages=messages, variables={"thinking": False})


def test_an_export_that_thinks_gives_the_prompt_and_the_rows_of_its_training(today, tmp_path):
    messages = [ask(1), think_and_say(1)]
    changed = set()
    for path in sorted(TRL_TEMPLATES.glob("*.jinja")):
        judge, _ = opened(today, tmp_path / path.stem, path.read_text())
        rows = today("chat", messages=messages)
        if not rows[0]["thinks"]:
            continue
        exported = today("export", thinks=True)["chat_template.jinja"]
        ((before, _, _),) = learned_runs(judge, rows[0])
        prompt = transformers_text(judge, messages[:1], chat_template=exported, add_generation_prompt=True)
        assert prompt.strip() == before.strip(), path.stem
        opened(today, tmp_path / f"{path.stem}-again", exported)
        assert today("chat", messages=messages) == [rows[0] | {"thinks": False}], path.stem
        changed.add(path.stem)
    assert {"gemma4", "qwen3_5_nothink"} <= changed and "qwen3" not in changed


def test_variables_change_the_prompt_and_become_the_exports_defaults(today, tmp_path):
    judge, _ = opened(today, tmp_path, (TRL_TEMPLATES / "qwen3.jinja").read_text())
    messages = [ask(1), say(1)]
    by_record = today("chat", messages=messages, variables={"enable_thinking": False})
    assert [run[1] for run in learned_runs(judge, by_record[0])] == ["say1x<|im_end|>"]
    assert "`style`" in today.refuses("chat", messages=messages, variables={"style": "Be brief."})
    assert "never reads" in today.refuses("open", name=tmp_path, kwargs={"enable_thinkng": False})
    today("open", name=tmp_path, kwargs={"enable_thinking": False})
    assert today("chat", messages=messages) == by_record
    exported = {"chat_template": today("export")["chat_template.jinja"], "add_generation_prompt": True}
    assert transformers_text(judge, messages[:1], **exported).endswith("</think>\n\n")
    assert transformers_text(judge, messages[:1], enable_thinking=True, **exported).endswith("assistant\n")


def test_a_system_message_that_is_only_a_switch_is_no_loss(today, tmp_path):
    judge, _ = opened(today, tmp_path, (TRL_TEMPLATES / "smollm3.jinja").read_text())
    messages = [{"role": "system", "content": "/no_think"}, ask(1), say(1)]
    (row,) = today("chat", messages=messages)
    assert judge.decode(row["ids"]) == transformers_text(judge, messages)


@pytest.mark.parametrize(
    "join",
    ["ns.text + '<|open|>' + m.role + ' ' + m.content + '<|shut|>'", "ns.text ~ m.content ~ eos_token"],
)
def test_a_template_that_concatenates_takes_500_turns(today, tmp_path, join):
    loop = "{% for m in messages %}{% set ns.text = " + join + " %}{% endfor %}"
    judge, _ = opened(today, tmp_path, "{% set ns = namespace(text='') %}" + loop + "{{ ns.text }}")
    messages = [
        turn | {"content": turn["content"] + " and so on" * 40}
        for at in range(500)
        for turn in (ask(at), say(at))
    ]
    (row,) = today("chat", messages=messages)
    assert judge.decode(row["ids"]) == transformers_text(judge, messages)
    assert (
        sum(now and not before for before, now in zip(row["learned"], row["learned"][1:], strict=False))
        == 500
    )
