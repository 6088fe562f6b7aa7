"""The judge of training: transformers or peft, with torch's own AdamW, clipping and cosine schedule."""

from dataclasses import dataclass, field

import torch
from numpy.testing import assert_allclose

from support.tiny import ADAM_EPSILON

TOLERANCE = 1e-4

# The models are tiny and tests run side by side, so further threads would only spin, waiting for each other.
torch.set_num_threads(1)


@dataclass
class Trained:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    first_gradients: dict = field(default_factory=dict)


def row_loss(model, row):
    """The summed loss and the number of labelled tokens of one document, run alone."""
    ids = torch.tensor([row["input_ids"]])
    if "labels" in row:
        count = sum(label != -100 for label in row["labels"][1:])
        return model(
            ids, labels=torch.tensor([row["labels"]]), num_items_in_batch=1, **row.get("inputs", {})
        ).loss, count
    targets = torch.tensor(row["targets"])
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0], targets, reduction="sum")
    return loss, int((targets != -100).sum())


def mean_loss(model, rows):
    losses, counts = zip(*(row_loss(model, row) for row in rows), strict=True)
    return sum(losses) / sum(counts)


def train_reference(model, steps, peak=1e-3):
    """`steps` holds each step's documents. The settings are those of runs.RECIPE."""
    trained = {
        name.replace(".default", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    optimizer = torch.optim.AdamW(
        trained.values(), lr=peak, betas=(0.9, 0.95), eps=ADAM_EPSILON, weight_decay=0.1
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps), eta_min=peak / 10)
    result = Trained()
    for rows in steps:
        loss = mean_loss(model, rows)
        loss.backward()
        if not result.first_gradients:
            result.first_gradients = {name: weight.grad.clone() for name, weight in trained.items()}
        result.losses.append(loss.item())
        result.norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item())
        result.rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return result


def in_steps(rows, size=3):
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def relative_error(found, expected):
    difference = (found.double() - expected.double()).norm()
    # An expert that no token reached has a gradient of zero, which only zero matches.
    return 0 if difference == 0 else (difference / expected.double().norm()).item()


def assert_close_tensors(found, expected, tolerance=TOLERANCE):
    assert found
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def assert_same_bits(found, expected):
    assert found
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def assert_matches(run, reference, tolerance=TOLERANCE):
    """Each step's loss and norm, and each tensor's first gradient: the norm alone hides real faults."""
    assert_allclose(run.series("loss"), reference.losses, rtol=tolerance)
    assert_allclose(run.series("grad_norm"), reference.norms, rtol=tolerance)
    assert_allclose(run.series("lr"), reference.rates, rtol=1e-9)
    assert_close_tensors(run.first_gradients(), reference.first_gradients, tolerance)
