"""The PyTorch side of cpu.py, which runs it in a process of its own."""

import argparse
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers


def save_model(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    build: Any = transformers.AutoModelForCausalLM.from_config
    build(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)
    return {"torch": torch.__version__, "transformers": transformers.__version__}


def shard(model: Any, settings: dict[str, Any]) -> None:
    """FSDP2 over Gloo, with a unit for each layer and one for the rest."""
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{settings['store']}", timedelta(minutes=5), settings["ranks"], settings["rank"]
    )
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (settings["ranks"],))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)


def train(settings: dict[str, Any]) -> None:
    """The first rank adds a line to the file `metrics` after each step."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        settings["model"], dtype=torch.float32, **{"attn_implementation": "sdpa"} | settings["loading"]
    )
    if settings["lora"]:
        import peft  # Only here, since it adds to the memory of the process.

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings["lora"]))
    ranks = settings["ranks"]
    if ranks > 1:
        shard(model, settings)
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, fused=True, **settings["optimizer"])
    rows = [json.loads(line)["input_ids"] for line in Path(settings["data"]).read_text().splitlines()]
    facts = {"threads": torch.get_num_threads(), "trainable_parameters": sum(map(torch.numel, parameters))}
    for batch in torch.tensor(rows).split(settings["rows"]):
        ids = batch.chunk(ranks)[settings["rank"]]
        with torch.autocast("cpu", torch.bfloat16, enabled=settings["precision"] == "bf16"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        if ranks > 1:
            torch.distributed.all_reduce(total)
        if settings["rank"] == 0:
            with Path(settings["metrics"]).open("a") as metrics:
                print(json.dumps({"loss": total.item() / ranks, **facts}), file=metrics)
    if ranks > 1:
        torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["save-model", "train"])
    parser.add_argument("settings", type=json.loads)
    arguments = parser.parse_args()
    if arguments.task == "train":
        train(arguments.settings)
    else:
        print(json.dumps(save_model(Path(arguments.settings["model"]), arguments.settings["config"])))


if __name__ == "__main__":
    main()
