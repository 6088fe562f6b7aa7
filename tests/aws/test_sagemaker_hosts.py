"""The requests of cluster=sm_jobs, carried out on simulated hosts that share no disk."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.awkward import awkward_strings, write_config
from support.clusters.aws import RECIPE, TEXT, aws_environment, free_ports, metrics
from support.clusters.sagemaker import CLUSTER, CONFIG, Attempt, render
from support.clusters.servers import Namespace, wait_for
from support.post_training import objective, prompts, save_chat_model
from support.programs import write_json_lines

STOPPED = 75
RECIPE_WORDS = ["recipe.yaml", *CLUSTER, f"{CONFIG}.inputs.s3.train=s3://bucket/data", "trainer.num_nodes=2"]


@pytest.fixture
def submit(braise):
    """Gives a function that starts an attempt of the job, each time on new hosts."""
    bucket = braise.folder / "bucket"
    (bucket / "data").mkdir(parents=True)
    (bucket / "data/text.txt").write_text(TEXT)
    (braise.folder / "recipe.yaml").write_text(RECIPE)
    braise.env |= aws_environment(free_ports(1)[0])
    attempts = []

    def submit(*words):
        request, folder = render(braise, *words)
        address = request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
        shutil.copytree(folder, bucket / address.removeprefix("s3://bucket/"))

        def start(**options):
            attempts.append(
                Attempt(network, braise.folder / f"attempt{len(attempts)}", bucket, request, **options)
            )
            return attempts[-1]

        return start

    with Namespace("printf '127.0.0.21 algo-1\\n127.0.0.22 algo-2\\n' >>hosts") as network:
        yield submit


def steps_in(checkpoints):
    return sorted(int(folder.name[5:]) for folder in checkpoints.glob("sharded/step_*"))


def test_two_hosts_train_through_a_stop_a_resume_and_an_export(braise, submit):
    words = [*RECIPE_WORDS, f"{CONFIG}.tensorboard_config.output_path=s3://bucket/events"]
    saved = braise.folder / "bucket/jobs/test/checkpoints"
    start = submit(*words, "trainer.max_steps=1000000")
    last = 0
    for _ in range(2):
        attempt = start()
        wait_for(
            lambda: max(steps_in(attempt.hosts[0] / "checkpoints"), default=0) > last + 2,  # noqa: B023
            attempt.logs,
        )
        attempt.stop()
        attempt.end(STOPPED)
        assert last == 0 or f"step_{last}" in attempt.logs()
        last = metrics(attempt.hosts[0] / "output/data")[-1][0]
        for rank, host in enumerate(attempt.hosts):
            files = host.glob(f"checkpoints/sharded/step_{last}/rank*")
            assert [file.name for file in files] == [f"rank_{rank}.safetensors"]

    # The second host was killed before its last file had been copied.
    (saved / f"sharded/step_{last}/rank_1.safetensors").unlink()
    length = f"trainer.max_steps={last + 3}"
    final = submit(*words, length)().end(0)
    assert "skipping a damaged checkpoint" in final.logs()

    braise("run", "recipe.yaml", "model.data.train_dir=bucket/data", "trainer.devices=2", length)
    unbroken = braise.folder / "results/test"
    first, second = final.hosts
    assert metrics(first / "output/data") == metrics(unbroken)
    for file in (unbroken / "model").glob("[!.]*"):
        # The card names the data's folder, which on SageMaker is the channel's.
        assert (first / "model" / file.name).read_bytes() == file.read_bytes().replace(b"`data`", b"`train`")
    assert list(first.glob("output/tensorboard/events.out.tfevents.*")) and not list(second.glob("model/*"))
    assert not (first / "output/failure").exists()


def test_a_first_save_that_did_not_arrive_whole_starts_the_run_again(braise, submit):
    start = submit(
        *RECIPE_WORDS, "trainer.max_steps=2", "exp_manager.export_full_model.final_export_dir=/opt/ml/model"
    )
    first = start().end(0)
    saved = braise.folder / "bucket/jobs/test/checkpoints"
    (saved / "sharded/step_2/rank_1.safetensors").unlink()
    shutil.rmtree(saved / "full")
    second = start().end(0)
    assert "starts again" in second.logs()
    assert len({(each.hosts[0] / "model/model.safetensors").read_bytes() for each in (first, second)}) == 1


def test_a_model_in_a_channel_is_adapted_and_both_exports_are_kept(braise, submit):
    braise("run", "recipe.yaml", "model.data.train_dir=bucket/data", "run.name=base")
    shutil.copytree(braise.folder / "results/base/model", braise.folder / "bucket/base")
    model = [
        f"+{CONFIG}.inputs.s3.base=s3://bucket/base",
        "model.hf_model_name_or_path=/opt/ml/input/data/base",
    ]
    (host,) = submit(*RECIPE_WORDS, *model, "trainer.num_nodes=1", "model.peft.peft_type=lora")().end(0).hosts
    assert (host / "model/model.safetensors").exists() and (
        host / "model/adapter/adapter_model.safetensors"
    ).exists()


def test_two_hosts_sample_and_compare_with_a_reference_in_a_channel(braise, submit):
    for seed, name in enumerate(["base", "reference"]):
        save_chat_model(braise.folder / "bucket" / name, seed)
    (braise.folder / "bucket/data/text.txt").unlink()
    write_json_lines(
        braise.folder / "bucket/data/train.jsonl", [record | {"answer": "a"} for record in prompts()]
    )
    words = [f"+{CONFIG}.inputs.s3.{name}=s3://bucket/{name}" for name in ("base", "reference")]
    words += [
        "model.hf_model_name_or_path=/opt/ml/input/data/base",
        "trainer.max_steps=2",
        "trainer.accelerator=cpu",
        "trainer.devices=1",
    ]
    words += objective(
        "grpo", reward="contains", max_new_tokens=8, beta=0.1, reference="/opt/ml/input/data/reference"
    )
    first, _ = submit("fine-tuning/grpo", *RECIPE_WORDS[1:], *words)().end(0).hosts
    assert "guided by `reference`" in (first / "model/README.md").read_text()


def test_the_cause_of_a_failure_is_left_for_the_service(braise, submit):
    (braise.folder / "bucket/data/more.jsonl").write_text('{"text": "whole"}\n{"text": \n')
    for host in submit(*RECIPE_WORDS)().end(2).hosts:
        assert "/opt/ml/input/data/train/more.jsonl" in (host / "output/failure").read_text()[:1024]
    assert "SageMaker" in braise.refuses("train")


SCRIPT = """
import json, os, signal, sys, time
def save(*_):
    time.sleep(0.3)
    open("/opt/ml/checkpoints/saved", "w").close()
    sys.exit(7)
signal.signal(signal.SIGTERM, save)
with open("/opt/ml/output/data/seen.json", "w") as file:
    json.dump({"arguments": sys.argv[1:], "environment": dict(os.environ)}, file)
while os.environ.get("LINGER"):
    time.sleep(0.1)
"""


def submit_script(braise, submit, nodes, arguments, variables):
    (braise.folder / "bucket/code").mkdir()
    (braise.folder / "bucket/code/train.py").write_text(SCRIPT)
    script = {"entry_script": "/opt/ml/input/data/code/train.py", "script_args": arguments}
    config = {"training_cfg": script | {"run": {"name": "custom", "nodes": nodes, "ntasks_per_node": 1}}}
    site = write_config(braise.folder / "site.yaml", {"sm_jobs": {"env_vars": variables}})
    braise.env["BRAISE_SITE"] = str(site)
    file = write_config(braise.folder / "custom.yaml", config)
    return submit(file, *CLUSTER, f"+{CONFIG}.inputs.s3.code=s3://bucket/code")


def test_a_custom_script_gets_its_place_and_its_text_byte_for_byte(braise, submit):
    arguments = awkward_strings(1, 40)
    variables = {f"VALUE_{number}": text for number, text in enumerate(awkward_strings(2, 40))}
    tools = Path(sys.executable).parent
    attempt = submit_script(braise, submit, 2, arguments, variables)(env={"PATH": str(tools)}).end(0)
    for rank, host in enumerate(attempt.hosts):
        seen = json.loads((host / "output/data/seen.json").read_text())
        assert seen["arguments"] == arguments
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "NCCL_SOCKET_IFNAME": "lo"}
        assert seen["environment"].items() >= (variables | place).items()
    subprocess.run([tools / "shellcheck", *attempt.hosts[0].glob("input/data/braise/*.sh")], check=True)


@pytest.mark.full
def test_a_custom_script_has_time_to_save_and_its_failure_is_reported(braise, submit):
    launcher = braise.folder / "bin/torchrun"
    launcher.parent.mkdir()
    launcher.write_text(
        f'#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\nshift\nexec {sys.executable} "$@"\n'
    )
    launcher.chmod(0o755)
    attempt = submit_script(braise, submit, 1, [], {"LINGER": "1"})(env={"PATH": str(launcher.parent)})
    (host,) = attempt.hosts
    wait_for((host / "output/data/seen.json").exists, attempt.logs)
    attempt.stop()
    attempt.end(7)
    assert (host / "checkpoints/saved").exists() and "status 7 on algo-1" in (
        host / "output/failure"
    ).read_text()


def test_a_job_that_completes_has_its_model_in_the_archive(braise, submit):
    paths = ["exp_manager.exp_dir=/opt/ml/model", "exp_manager.checkpoint_dir=/opt/ml/checkpoints"]
    words = [
        *RECIPE_WORDS,
        *paths,
        "trainer.num_nodes=1",
        "exp_manager.checkpoint_callback_params.save_last=false",
    ]
    start = submit(*words, "trainer.max_steps=3")
    (first,) = start().end(0).hosts
    # The attempt was cut off before its export had reached S3.
    shutil.rmtree(braise.folder / "bucket/jobs/test/checkpoints/full")
    (second,) = start().end(0).hosts
    assert len({(host / "model/model.safetensors").read_bytes() for host in (first, second)}) == 1
    (third,) = submit(*words, "trainer.max_steps=2")().end(3).hosts
    assert "an earlier job took this run to step 3" in (third / "output/failure").read_text()
