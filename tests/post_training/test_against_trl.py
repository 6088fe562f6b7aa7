"""Each objective is held to TRL for ten steps, with each tensor's first gradient."""

import datasets
import peft
import pytest
import transformers
import trl
import trl.rewards
from numpy.testing import assert_allclose
from support.models import load, save_adapter
from support.post_training import (
    BATCH,
    NEW_TOKENS,
    SAMPLES,
    STEPS,
    chats,
    grpo,
    objective,
    pairs,
    play_agent,
    post_training,
    prompts,
    save_chat_model,
)
from support.reference import TOLERANCE, assert_close_tensors
from support.tiny import ADAM_EPSILON
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore")
ADAPTER = ["model.peft.peft_type=lora", "model.peft.initial_adapter=adapter"]


class FirstGradients(transformers.TrainerCallback):
    found = None

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = [(name, weight) for name, weight in model.named_parameters() if weight.grad is not None]
        self.found = self.found or {
            name.replace(".default", ""): weight.grad.clone() for name, weight in trained
        }


def settings(folder, **more):
    return {
        "output_dir": folder / "trl",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "adam_epsilon": ADAM_EPSILON,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | more


def policy(folder, adapted=False):
    model = load(folder / "base")
    return (
        peft.PeftModel.from_pretrained(
            model, save_adapter(folder / "adapter", folder / "base"), is_trainable=True
        )
        if adapted
        else model
    )


def assert_trains_alike(run, trainer, **figures):
    """`figures` gives TRL's name for each further field of the metrics."""
    trainer.add_callback(gradients := FirstGradients())
    trainer.train()
    log = [line for line in trainer.state.log_history if "loss" in line]
    assert len(log) == STEPS
    # TRL adds an answer's log-probabilities in fp32, so a pair's small difference is only that exact.
    least = TOLERANCE if "margin" in figures else 1e-5
    for ours, theirs in {"loss": "loss", **figures}.items():
        assert_allclose(
            run.series(ours), [line[theirs] for line in log], rtol=TOLERANCE, atol=least, err_msg=ours
        )
    assert_close_tensors(run.first_gradients(), gradients.found)


DPO_CASES = {
    "dpo": (objective("dpo", nll_weight=0), {}),
    # TRL's sigmoid loss has no smoothing, but this sum of its losses comes to a smoothing of 0.1.
    "smoothed": (
        objective("dpo", label_smoothing=0.1, nll_weight=0),
        {"loss_type": ["sigmoid", "robust"], "loss_weights": [1.2, -0.2], "label_smoothing": 0.25},
    ),
    "with-the-default-nll": (
        objective("dpo", beta=0.3),
        {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 1]},
    ),
    "ipo": (objective("ipo", beta=0.4), {"beta": 0.4, "loss_type": ["ipo"]}),
    "other-reference": (objective("dpo", reference="other", nll_weight=0), {}),
    "from-an-adapter": ([*objective("dpo", nll_weight=0), *ADAPTER], {}),
}


@pytest.mark.parametrize("case", DPO_CASES)
def test_losses_with_a_reference(braise, tmp_path, tokenizer, case):
    overrides, theirs = DPO_CASES[case]
    save_chat_model(tmp_path / "other", seed=5, num_hidden_layers=1, hidden_size=48)
    adapted = case == "from-an-adapter"
    trainer = trl.DPOTrainer(
        policy(tmp_path, adapted),
        None if adapted else load(tmp_path / ("other" if case == "other-reference" else "base")),
        trl.DPOConfig(**settings(tmp_path, **theirs)),
        train_dataset=datasets.Dataset.from_list(pairs()),
        processing_class=tokenizer,
    )
    run = post_training(braise, "run", pairs(), *overrides).train()
    assert_trains_alike(run, trainer, margin="rewards/margins", chosen_reward="rewards/chosen")


@pytest.mark.parametrize(
    ("overrides", "kind", "config", "theirs"),
    [
        (objective("simpo"), CPOTrainer, CPOConfig, {"loss_type": "simpo", "beta": 2, "cpo_alpha": 0}),
        (
            objective("simpo", simpo_gamma=1, nll_weight=1, label_smoothing=0.1),
            CPOTrainer,
            CPOConfig,
            {"loss_type": "simpo", "beta": 2, "simpo_gamma": 1, "label_smoothing": 0.1},
        ),
        (objective("orpo"), ORPOTrainer, ORPOConfig, {}),
    ],
    ids=["simpo", "simpo-with-nll", "orpo"],
)
def test_losses_without_one(braise, tmp_path, tokenizer, overrides, kind, config, theirs):
    tokenizer.bos_token = None  # These trainers would put it before the template's own start.
    trainer = kind(
        policy(tmp_path),
        config(**settings(tmp_path, max_length=64, **theirs)),
        train_dataset=datasets.Dataset.from_list(pairs()),
        processing_class=tokenizer,
    )
    run = post_training(braise, "run", pairs(), *overrides).train()
    assert_trains_alike(run, trainer, margin="rewards/margins")


@pytest.mark.parametrize(("beta", "adapted"), [(0, False), (1, False), (0.3, True)])
def test_distillation(braise, tmp_path, tokenizer, beta, adapted):
    save_chat_model(
        tmp_path / "teacher", seed=5, num_hidden_layers=3, hidden_size=96, tie_word_embeddings=adapted
    )
    trainer = GKDTrainer(
        policy(tmp_path, adapted),
        load(tmp_path / "teacher"),
        GKDConfig(**settings(tmp_path, beta=beta, lmbda=0)),
        train_dataset=datasets.Dataset.from_list(chats()),
        processing_class=tokenizer,
    )
    overrides = objective("distill", teacher="teacher", beta=beta) + (ADAPTER if adapted else [])
    assert_trains_alike(post_training(braise, "run", chats(), *overrides).train(), trainer)


GRPO_CASES = {
    "plain": ({}, {}),
    "kl-and-updates": (
        {"beta": 0.2, "updates": 2, "temperature": 0.7, "clip_low": 0.05},
        {"beta": 0.2, "num_iterations": 2, "temperature": 0.7, "epsilon": 0.05, "epsilon_high": 0.2},
    ),
    "from-an-adapter": ({"beta": 0.2}, {"beta": 0.2}),
    "dapo": (
        {"variant": "dapo", "updates": 2},
        {"num_iterations": 2, "epsilon_high": 0.28, "mask_truncated_completions": True},
    ),
    "dr_grpo": ({"variant": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"variant": "gspo", "updates": 2},
        {
            "num_iterations": 2,
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
}


@pytest.mark.parametrize("case", GRPO_CASES)
def test_grpo_on_the_same_samples(braise, tmp_path, tokenizer, case):
    ours, theirs = GRPO_CASES[case]
    adapted = case == "from-an-adapter"
    model = policy(tmp_path, adapted)

    def reward(ids):
        """Some groups come out equal."""
        return float(sum(ids) % 3 == 0)

    run = grpo(braise, "run", *(ADAPTER if adapted else []), **ours)
    batches = iter(play_agent(run, reward))

    def replay(*_):
        asked, answers = next(batches)
        return {"prompt_ids": asked, "completion_ids": answers, "logprobs": None}

    rewards = [lambda completion_ids, **_: list(map(reward, completion_ids))]
    if case == "dapo":
        rewards.append(trl.rewards.get_soft_overlong_punishment(NEW_TOKENS, NEW_TOKENS // 5))
    sizes = {
        "per_device_train_batch_size": BATCH * SAMPLES,
        "num_generations": SAMPLES,
        "max_completion_length": NEW_TOKENS,
    }
    trainer = trl.GRPOTrainer(
        model,
        rewards,
        trl.GRPOConfig(**settings(tmp_path, **sizes, **theirs)),
        datasets.Dataset.from_list(prompts()),
        processing_class=tokenizer,
        rollout_func=replay,
    )
    assert_trains_alike(run, trainer)
    assert 0 < sum(run.series("equal_groups")) < STEPS
    assert 0 < sum(run.series("truncated")) < STEPS
    assert (max(run.series("clipped")) > 0) == ("updates" in ours)
