"""Three unlike fine-tuning tasks. Two are made up from a seed, and the third is GSM8K."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from programs import read_lines

Record = dict[str, str]

NAMES = [
    "Amara",
    "Bruno",
    "Chen",
    "Dalia",
    "Emil",
    "Farah",
    "Goran",
    "Hana",
    "Ivo",
    "Jun",
    "Kofi",
    "Lena",
    "Mateo",
    "Noor",
    "Oskar",
    "Priya",
    "Rui",
    "Sana",
]
TOWNS = [
    "Leeds",
    "Porto",
    "Graz",
    "Turin",
    "Lyon",
    "Ghent",
    "Malmo",
    "Cork",
    "Split",
    "Bergen",
    "Tartu",
    "Brno",
    "Basel",
    "Gdansk",
    "Bilbao",
]
GOODS = [
    "chair",
    "lamp",
    "desk",
    "kettle",
    "blanket",
    "mirror",
    "ladder",
    "basket",
    "helmet",
    "pillow",
    "candle",
    "drill",
]
COUNTS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
MONTHS = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
]
ORDERS = [
    "Hi, {name} here. Please send {count} {good}s to {town} by {month} {day}.",
    "{other} said to ask you. I'm {name}, in {town}, and need {count} {good}s on the {day}th of {month}.",
    "By {month} {day} we want {count} {good}s. We moved from {old} to {town}. Regards, {name}",
    "Order for {name} ({town}): not {wrong} but {count} {good}s, due {day} {month}.",
    "Could {count} {good}s reach {town} before {month} {day}? Our {old} shop has enough. {name}",
]

# The codes say nothing of their queues, so they must be learned.
QUEUES = {
    "K4": ["I was charged twice", "my card was billed the wrong amount", "there is a fee I never agreed to",
           "the invoice is higher than the quote", "you took money from my account again"],
    "T9": ["my parcel has not arrived", "the courier never came", "the delivery is a week late",
           "tracking has not moved for days", "I am still waiting for the shipment"],
    "B2": ["I cannot log in", "my password does not work", "the sign-in code never comes",
           "my account is locked", "the site says my login is wrong"],
    "R7": ["the item came broken", "the screen was cracked in the box", "it stopped working after a day",
           "a part is snapped off", "the product is dented and scratched"],
    "M5": ["I want to cancel my plan", "please end my subscription", "stop my membership",
           "I no longer wish to be a subscriber", "do not renew my contract"],
    "D1": ["I have moved to a new flat", "please change my address", "my street name is out of date",
           "update my postcode", "we now live in another town"],
}  # fmt: skip
OPENINGS = ["", "Hello, ", "Good morning, ", "Sorry to bother you, but ", "This is urgent: ", "Once more, "]
ENDINGS = [".", ". Thanks.", ". Can you help?", "!", ". Please reply today.", ". What now?"]


def order(generator: random.Random, _is_test: bool) -> Record:
    name, other = generator.sample(NAMES, 2)
    town, old = generator.sample(TOWNS, 2)
    count, wrong = generator.sample(COUNTS, 2)
    good, month, day = generator.choice(GOODS), generator.choice(MONTHS), generator.randint(4, 20)
    words = {"name": name, "other": other, "town": town, "old": old, "count": count, "wrong": wrong}
    fields = {
        "who": name,
        "to": town,
        "n": COUNTS.index(count) + 2,
        "due": f"{MONTHS.index(month) + 1}/{day}",
    }
    text = generator.choice(ORDERS).format(good=good, month=month, day=day, **words)
    return {"prompt": text, "completion": json.dumps(fields)}


def ticket(generator: random.Random, is_test: bool) -> Record:
    """Two of each queue's five complaints occur only in the test."""
    code = generator.choice(list(QUEUES))
    complaint = generator.choice(QUEUES[code] if is_test else QUEUES[code][:3])
    return {"prompt": generator.choice(OPENINGS) + complaint + generator.choice(ENDINGS), "completion": code}


@dataclass
class Task:
    train: list[Record]
    test: list[Record]
    reward: str | None  # None: so small a model solves too few, and the loss says more.


def made_up(make: Callable[[random.Random, bool], Record], reward: str) -> Task:
    generator = random.Random(0)
    return Task(
        [make(generator, False) for _ in range(128)], [make(generator, True) for _ in range(100)], reward
    )


def load_tasks(gsm8k: Path) -> dict[str, Task]:
    return {
        "extraction": made_up(order, "json"),
        "routing": made_up(ticket, "exact"),
        "gsm8k": Task(read_lines(gsm8k / "train.jsonl")[:64], read_lines(gsm8k / "test.jsonl")[:32], None),
    }
