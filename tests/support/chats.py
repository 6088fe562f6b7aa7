"""Chats of uneven length, and what transformers answers to them."""

import random

import torch

from support.templates import save_tokenizer

# Short, since the tiny models have few positions. With it the tokenizer has 263 tokens.
TEMPLATE = (
    "{% if tools %}<|tools|>{% for tool in tools %}{{ tool.function.name }}{% endfor %}{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role[0] }}{{ m.content }}<|shut|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>a{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
NEW_TOKENS = 14
GREEDY = ("--temperature", 0, "--max-new-tokens", NEW_TOKENS)


def give_tokenizer(folder):
    (folder / "generation_config.json").unlink()
    return save_tokenizer(folder, TEMPLATE, end="<|shut|>")


def uneven_chats(count=9, seed=0):
    """Of up to 50 tokens, so that some fill several pages of the cache."""
    draw = random.Random(seed)
    chats = []
    for index in range(count):
        roles = draw.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
        turns = [
            {"role": role, "content": "".join(draw.choices("abcdefgh", k=draw.randint(1, 36 // len(roles))))}
            for role in roles
        ]
        chats.append({"messages": turns, **({"tools": [TOOL]} if index % 4 == 3 else {})})
    return chats


def prompt_ids(tokenizer, chat):
    return tokenizer.apply_chat_template(
        chat["messages"], tools=chat.get("tools"), add_generation_prompt=True
    )["input_ids"]


def greedy_ids(model, ids, stops, count=NEW_TOKENS, **inputs):
    prompt = torch.tensor([ids])
    output = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=stops,
        **inputs,
    )
    return [token for token in output[0, len(ids) :].tolist() if token not in stops]
