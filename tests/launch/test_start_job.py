"""What `start-job` renders from its flags. No cluster is involved."""

import json
import random
import shlex
import subprocess
from pathlib import Path
from string import Template

import pytest
from support.awkward import awkward_strings, files_holding
from support.clusters.kubernetes import (
    container_of,
    expanded,
    frozen,
    plain_variables,
    pod_template,
    read_manifests,
    required_labels,
    tiny_recipe,
    workers,
)
from support.clusters.stand_ins import write_script

HEALTH = "sagemaker.amazonaws.com/node-health-status"
DEEP_HEALTH = "sagemaker.amazonaws.com/deep-health-check-status"
SCRIPT = ["--job-name", "mine", "--image", "img", "--entry-script", "train.py", "--node-count", 2]
SCRIPT += ["--instance-type", "ml.g5.48xlarge"]


@pytest.fixture
def braise(braise):
    """With no kubectl to find, a dry run shows that it needs none."""
    braise.env["PATH"] = "/nowhere"
    return braise


def start(braise, *flags):
    return read_manifests(braise.json("start-job", "--dry-run", *flags)["files"])


def test_trainium_asks_for_chips_and_not_cores(braise):
    objects = start(braise, *SCRIPT[:-1], "ml.trn1.32xlarge")
    limits = container_of(objects["PyTorchJob"])["resources"]["limits"]
    assert limits == {"aws.amazon.com/neuron": "16", "vpc.amazonaws.com/efa": "8"}
    assert frozen(objects)["tasks_per_node"] == 32


@pytest.mark.parametrize("seed", range(8))
def test_awkward_values_reach_the_worker_byte_for_byte(braise, seed):
    """From start-job's flags, through the YAML, the kubelet's expansion and start.sh, to torchrun's words."""
    texts = [*awkward_strings(seed, 10), "${HOME}\\", "\\${x}'", "$(NNODES)$$(A0)$", "\x7f\x85\u2028", ""]
    random.Random(seed).shuffle(texts)
    variables = {f"A{index}": text for index, text in enumerate(texts)}
    script = f"/code/{awkward_strings(seed, 1)[0]}.py"
    flags = ["--environment", json.dumps(variables), "--script-args", shlex.join(texts)]
    objects = start(braise, *SCRIPT[:4], "--entry-script", script, *SCRIPT[6:], *flags)
    given = plain_variables(objects["PyTorchJob"])
    assert {name: given[name] for name in variables} == variables

    mounted = braise.folder / "mounted"
    mounted.mkdir()
    for name, text in objects["ConfigMap"]["data"].items():
        (mounted / name).write_bytes(text.encode())
    write_script(braise.folder / "bin" / "torchrun", "printf '%s\\0' \"$@\" >words; env -0 >variables")
    command = [expanded(word, given) for word in container_of(objects["PyTorchJob"])["command"]]
    subprocess.run(
        [word.replace("/etc/braise", str(mounted)) for word in command],
        env={**given, "NODE_RANK": "1", "PATH": f"{braise.folder}/bin:/usr/bin:/bin"},
        cwd=braise.folder,
        check=True,
    )
    words, seen = (
        (braise.folder / name).read_bytes().decode().split("\0")[:-1] for name in ("words", "variables")
    )
    passed_on = [Template(word).safe_substitute(local_rank=0) for word in words]  # As torchrun does.
    assert passed_on[words.index("--") + 1 :] == [script, *texts]
    assert {f"{name}={text}" for name, text in variables.items()} <= set(seen)
    assert not (braise.folder / "pwned").exists()


def test_start_job_for_a_script(braise):
    objects = start(
        braise,
        *SCRIPT,
        *["-n", "kubeflow", "--tasks-per-node", 4, "--auto-resume", "True", "--max-retry", 5],
        *[
            "--queue-name",
            "q",
            "--priority",
            "high",
            "--service-account-name",
            "sa",
            "--pull-policy",
            "Never",
        ],
        *["--persistent-volume-claims", "a:/a,b:b", "--volumes", "v:/h:/m", "--results-dir", "out"],
        *["--environment", "CUDA_VISIBLE_DEVICES=0,1,A=b=c", "--environment", "NCCL_DEBUG=WARN"],
        *[
            "--script-args",
            "--lr 010 --note 'a b'",
            "--pre-script",
            "echo a,b; true",
            "--post-script",
            "sync",
        ],
        *["--job-kind", "kubeflow/PyTorchJob", "--command", "torchrun", "--scheduler-type", "Kueue"],
    )
    job, submission = objects["PyTorchJob"], frozen(objects)
    assert (job["metadata"]["name"], job["metadata"]["namespace"]) == ("mine", "kubeflow")
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q"
    assert job["metadata"]["annotations"] == {
        "sagemaker.amazonaws.com/enable-job-auto-resume": "true",
        "sagemaker.amazonaws.com/job-max-retry-count": "5",
    }
    assert (workers(objects)["replicas"], workers(objects)["restartPolicy"]) == (2, "OnFailure")
    spec, container = pod_template(job)["spec"], container_of(job)
    assert (spec["priorityClassName"], spec["serviceAccountName"]) == ("high", "sa")
    assert (container["imagePullPolicy"], container["resources"]["limits"]) == (
        "Never",
        {"nvidia.com/gpu": "4"},
    )
    assert [mount["mountPath"] for mount in container["volumeMounts"]][:3] == ["/a", "/b", "/m"]
    assert required_labels(job) == {
        HEALTH: ["Schedulable"],
        "node.kubernetes.io/instance-type": ["ml.g5.48xlarge"],
    }
    assert submission["environment"] == {"CUDA_VISIBLE_DEVICES": "0,1", "A": "b=c", "NCCL_DEBUG": "WARN"}
    assert submission["arguments"] == ["--lr", "010", "--note", "a b"]
    assert (submission["pre_script"], submission["post_script"]) == (["echo a,b; true"], ["sync"])
    assert Path(submission["folder"]).is_relative_to(braise.folder / "out")


def test_start_job_for_a_recipe_takes_overrides_in_three_forms(braise):
    recipe = ["--recipe", tiny_recipe(braise.folder), "--persistent-volume-claims", "a:data,b:/b"]
    recipe += ["--queue-name", "q", "--deep-health-check-passed-nodes-only", "true", "--override-parameters"]
    members = {
        "recipes.run.name": "a b",
        "recipes.trainer.num_nodes": 2,
        "recipes.model.optim.betas": [0.5, 0.75],
        "container": "host/img:1",
        "cluster": "k8s",
        "cluster_type": "k8s",
        "+cluster.custom_labels": {"example.com/team": "nlp"},
    }
    words = ["run.name='a b'", "trainer.num_nodes=2", "model.optim.betas=[0.5, 0.75]", "container=host/img:1"]
    words += ["cluster.custom_labels={example.com/team: nlp}"]
    for form in ([json.dumps(members)], [" ".join(words)], words):
        objects = start(braise, *recipe, *form)
        job = objects["PyTorchJob"]
        assert (job["metadata"]["name"], workers(objects)["replicas"]) == ("a-b", 2)
        assert {"example.com/team": "nlp", "kueue.x-k8s.io/queue-name": "q"}.items() <= job["metadata"][
            "labels"
        ].items()
        assert "priorityClassName" not in pod_template(job)["spec"]
        assert (container_of(job)["image"], required_labels(job)) == ("host/img:1", {DEEP_HEALTH: ["Passed"]})
        assert frozen(objects)["configuration"]["recipes"]["model"]["optim"]["betas"] == [0.5, 0.75]


@pytest.mark.parametrize("selector", [{"a/b": "c"}, {"required": {"a/b": ["c"]}}])
def test_a_label_selector_may_be_flat_or_nested(braise, selector):
    job = start(braise, *SCRIPT, "--label-selector", json.dumps(selector))["PyTorchJob"]
    assert required_labels(job) == {"a/b": ["c"]}


def test_start_job_takes_upstreams_sample_file(braise, test_data):
    text = (test_data / "hyperpod-recipes" / "custom_script" / "config_k8s.yaml").read_text()
    for value in ("/code/train.py", "ml.p5.48xlarge", "results", "img"):
        text = text.replace("???", value, 1)
    (braise.folder / "job.yaml").write_text(text)
    objects = start(braise, "--config-file", "job.yaml")
    assert objects["PyTorchJob"]["metadata"]["name"] == "test-custom"
    assert (workers(objects)["replicas"], workers(objects)["restartPolicy"]) == (8, "Never")
    assert frozen(objects)["arguments"] == ["--some_args", "debug", "--some_other_args", "1"]
    assert "cannot go with --config-file" in braise.refuses(
        "start-job", "--config-file", "job.yaml", "-n", "a"
    )
    (braise.folder / "job.yaml").write_text(text.replace("cluster_type: k8s", "cluster_type: slurm"))
    assert "submits to Kubernetes" in braise.refuses("start-job", "--config-file", "job.yaml", "--dry-run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (SCRIPT[:4], "--entry-script, --node-count, --instance-type"),
        ([*SCRIPT, "--max-retry", 2], "needs --auto-resume"),
        ([*SCRIPT, "--auto-resume", "true", "--restart-policy", "Never"], "needs --restart-policy OnFailure"),
        ([*SCRIPT, "--auto-resume", "perhaps"], "true or false"),
        ([*SCRIPT, "--persistent-volume-claims", "a"], "claimName:mountPath"),
        ([*SCRIPT, "--environment", "A"], "NAME=value"),
        ([*SCRIPT, "--script-args", "'a"], "not closed"),
        ([*SCRIPT, "--job-kind", "MPIJob"], "kubeflow/PyTorchJob"),
        ([*SCRIPT, "--scheduler-type", "None", "--queue-name", "q"], "drop one"),
        ([*SCRIPT, "--recipe", "quickstart"], "cannot go with --recipe"),
        (["--recipe", "quickstart", "--override-parameters", "max_steps"], "key=value"),
        (
            ["--recipe", "quickstart", "--override-parameters", '{"trainer.max_stpes": 1}'],
            "trainer.max_steps?",
        ),
    ],
)
def test_start_job_mistakes(braise, flags, message):
    assert message in braise.refuses("start-job", "--dry-run", *flags)
    assert list(braise.folder.iterdir()) == []


def test_start_job_refuses_a_recipe_that_cannot_fit(braise):
    flags = ["--recipe", tiny_recipe(braise.folder), "--image", "img", "--override-parameters"]
    flags += ["model.hidden_size=8192 model.intermediate_size=28672 model.num_hidden_layers=80 gpu_type=h100"]
    assert "--ignore-memory" in braise.refuses("start-job", "--dry-run", *flags)
    assert "PyTorchJob" in start(braise, *flags, "--ignore-memory")


def test_secrets_in_flags_reach_no_file_or_message(braise):
    marker = "marker-7f3a9c1e5b"
    flags = [
        "--environment",
        f"WANDB_API_KEY={marker}a",
        "--script-args",
        f"--hf_token={marker}b --password {marker}c",
    ]
    result = braise("start-job", "--dry-run", *SCRIPT, *flags)
    variables = container_of(read_manifests(json.loads(result.stdout)["files"])["PyTorchJob"])["env"]
    assert sum("secretKeyRef" in entry.get("valueFrom", {}) for entry in variables) == 3
    broken = f'{{"model.hf_access_token": "{marker}",}}'
    refusal = braise.refuses("start-job", "--recipe", "quickstart", "--override-parameters", broken)
    assert marker not in result.stderr + refusal
    assert files_holding(marker, braise.folder) == []
