"""What `run cluster=k8s` and `start-job` render. No cluster is involved."""

import json
import random
import re
import shlex
import subprocess
from pathlib import Path
from string import Template

import pytest
import yaml
from support.awkward import awkward_strings, files_holding, write_config
from support.catalog import needed_keys
from support.clusters.aws import aws_environment, free_ports
from support.clusters.kubernetes import (
    assert_kubeflow_would_admit,
    container_of,
    expanded,
    plain_variables,
    pod_template,
    read_manifests,
    tiny_recipe,
)
from support.clusters.servers import wait_for
from support.clusters.stand_ins import write_script
from support.programs import BIN, ROOT

HEALTH = "sagemaker.amazonaws.com/node-health-status"
DEEP_HEALTH = "sagemaker.amazonaws.com/deep-health-check-status"
CLAIM = "cluster.persistent_volume_claims=[{claimName:fsx-claim,mountPath:data}]"
SCRIPT = ["--job-name", "mine", "--image", "img", "--entry-script", "train.py", "--node-count", 2]
SCRIPT += ["--instance-type", "ml.g5.48xlarge"]


@pytest.fixture
def braise(braise):
    """With no kubectl to find, a dry run shows that it needs none."""
    braise.env["PATH"] = "/nowhere"
    return braise


def run_words(braise, *overrides):
    return ["run", tiny_recipe(braise.folder), "cluster=k8s", "container=img", *overrides, "--dry-run"]


def render(braise, *overrides):
    return read_manifests(braise.json(*run_words(braise, *overrides))["files"])


def start(braise, *flags):
    return read_manifests(braise.json("start-job", "--dry-run", *flags)["files"])


def frozen(objects):
    return json.loads(objects["ConfigMap"]["data"]["submission.json"])


def workers(objects):
    return objects["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Worker"]


def required_labels(job):
    affinity = pod_template(job)["spec"]["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return {entry["key"]: entry["values"] for entry in term["matchExpressions"]}


@pytest.mark.parametrize(
    ("overrides", "resources"),
    [
        (
            ["trainer.num_nodes=2", "trainer.devices=8", "instance_type=p5.48xlarge"],
            {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"},
        ),
        (
            ["trainer.num_nodes=2", "trainer.devices=8", "instance_type=ml.p4d.24xlarge"],
            {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "4"},
        ),
        (["trainer.num_nodes=2", "trainer.devices=2", "instance_type=p5.48xlarge"], {"nvidia.com/gpu": "2"}),
        (["trainer.num_nodes=2", "trainer.accelerator=cpu"], None),
        (
            [
                "trainer.num_nodes=2",
                "trainer.devices=8",
                "instance_type=p5.48xlarge",
                "cluster.resources={vpc.amazonaws.com/efa:0,memory:9Gi}",
            ],
            {"nvidia.com/gpu": "8", "memory": "9Gi"},
        ),
    ],
)
def test_resources_follow_the_instance(braise, overrides, resources):
    job = render(braise, *overrides)["PyTorchJob"]
    assert container_of(job).get("resources") == (resources and {"requests": resources, "limits": resources})


def test_trainium_asks_for_chips_and_not_cores(braise):
    objects = start(braise, *SCRIPT[:-1], "ml.trn1.32xlarge")
    limits = container_of(objects["PyTorchJob"])["resources"]["limits"]
    assert limits == {"aws.amazon.com/neuron": "16", "vpc.amazonaws.com/efa": "8"}
    assert frozen(objects)["tasks_per_node"] == 32


def test_a_trainium_recipe_runs_neurons_own_trainer(braise):
    words = [
        "training/llama/hf_llama3_8b_seq8k_trn1x4_pretrain",
        "cluster=k8s",
        CLAIM,
        "data.train_dir=/data/a",
    ]
    objects = read_manifests(
        braise.json("run", *words, "exp_manager.exp_dir=/data/run", "--dry-run")["files"]
    )
    container = container_of(objects["PyTorchJob"])
    assert container["resources"]["limits"] == {
        "aws.amazon.com/neuron": "16",
        "vpc.amazonaws.com/efa": "8",
    }
    assert (container["command"], workers(objects)["replicas"]) == (["bash", "/etc/braise/start.sh"], 4)
    assert {"start.sh", "neuron.sh"} <= set(objects["ConfigMap"]["data"])


def test_the_users_variables_win(braise):
    job = render(braise, "trainer.num_nodes=2", "trainer.devices=8", "env_vars.FI_PROVIDER=tcp")["PyTorchJob"]
    names = [entry["name"] for entry in container_of(job)["env"]]
    assert len(names) == len(set(names))
    variables = plain_variables(job)
    assert (variables["FI_PROVIDER"], variables["MASTER_ADDR"]) == ("tcp", "tiny-worker-0")


def test_every_label_and_volume_survives(braise):
    job = render(
        braise,
        "cluster.label_selector={required:{a:[x,y],b:z},preferred:{c:[1],d:[true]},weights:[7,9]}",
        "cluster.persistent_volume_claims=[{claimName:c,mountPath:data},{claimName:c,mountPath:/b,subPath:s}]",
        "cluster.volumes=[{volumeName:v,hostPath:/h,mountPath:/m/,readOnly:true}]",
    )["PyTorchJob"]
    assert required_labels(job) == {"a": ["x", "y"], "b": ["z"]}
    spec = pod_template(job)["spec"]
    preferred = spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert [(term["weight"], term["preference"]["matchExpressions"][0]["values"]) for term in preferred] == [
        (7, ["1"]),
        (9, ["true"]),
    ]
    mounts = {mount["mountPath"]: mount["name"] for mount in container_of(job)["volumeMounts"]}
    assert list(mounts) == ["/data", "/b", "/m", "/dev/shm", "/etc/braise"]
    assert sorted(set(mounts.values())) == sorted(volume["name"] for volume in spec["volumes"])


def test_results_go_to_the_claim_and_other_paths_are_reported(braise):
    data = ["model.data.use_synthetic_data=false", "model.data.train_dir=/data/train"]
    kept = braise(*run_words(braise, CLAIM, *data)).stderr
    assert "IS LOST" not in kept and "image must hold" not in kept
    assert "not checked until the job starts" in kept
    assert frozen(render(braise, CLAIM))["work_dir"] == "/data"

    elsewhere = [CLAIM, f"base_results_dir={braise.folder}/out", "exp_manager.exp_dir=/data/run"]
    assert frozen(render(braise, *elsewhere))["configuration"]["base_results_dir"] == "/data/results"

    outside = [data[0], "model.data.train_dir=/database", "exp_manager.exp_dir=/data/../run"]
    warnings = braise(*run_words(braise, CLAIM, *outside)).stderr
    assert re.search(r"exp_manager.exp_dir is /data/../run.*IS LOST", warnings)
    assert re.search(r"train_dir needs /database.*image must hold", warnings)

    # A relative path starts in the claim, even if this machine has such a file too.
    (braise.folder / "reward.py").touch()
    scored = [
        *data,
        "+model.data.val_dir=/data/val",
        "+trainer.limit_val_batches=1",
        "+model.objective.reward={python:reward.py}",
    ]
    said = braise(*run_words(braise, CLAIM, *scored)).stderr
    assert "image must hold" not in said and "copy it" not in kept
    assert re.search(r"look for model.objective.reward in /data/ .*copy it there", said)


@pytest.mark.parametrize(
    ("overrides", "policy", "limit"),
    [
        ([], "ExitCode", None),
        (["cluster.max_retry=0"], "Never", None),
        (["cluster.restartPolicy=OnFailure", "trainer.num_nodes=4"], "OnFailure", 13),
        (["cluster.auto_resume=true", "cluster.max_retry=1"], "OnFailure", 2),
        (
            [
                "cluster.auto_resume=true",
                "cluster.annotations={sagemaker.amazonaws.com/job-max-retry-count:9}",
            ],
            "OnFailure",
            10,
        ),
    ],
)
def test_restarts_are_bounded_or_go_by_the_exit_status(braise, overrides, policy, limit):
    objects = render(braise, *overrides)
    assert workers(objects)["restartPolicy"] == policy
    assert objects["PyTorchJob"]["spec"]["runPolicy"].get("backoffLimit") == limit


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("container=x.sqsh", "an image in a registry"),
        ("+cluster.pullPolcy=Never", "did you mean cluster.pullPolicy"),
        ("cluster.restartPolicy=Sometimes", "one of Never, OnFailure"),
        ("cluster.namespace=My_Team", "lower-case"),
        ("cluster.custom_labels={a:'x y'}", "a label's value"),
        ("cluster.custom_labels={job-name:x}", "by which a job finds its pods"),
        ("cluster.annotations={a/b/c:x}", "has the key 'a/b/c'"),
        ("cluster.annotations={sagemaker.amazonaws.com/enable-job-auto-resume:true}", "needs OnFailure"),
        ("cluster.resources={memory:4GB}", "not a Kubernetes quantity"),
        ("cluster.label_selector={preferred:{a:b},weights:[1,2]}", "2 weights for 1"),
        ("cluster.label_selector={requierd:{a:b}}", "did you mean cluster.label_selector.required"),
        ("cluster.tolerations=[{key:a,effect:Never}]", "one of NoSchedule"),
        ("cluster.persistent_volume_claims=[{claimName:a}]", "needs a mountPath"),
        ("cluster.volumes=[{volumeName:a,hostPath:h,mountPath:/m}]", "must start with /"),
        ("cluster.volumes=[{volumeName:a,hostPath:/h,mountPath:/etc/braise}]", "which is taken"),
        ("run.dependency=afterok:1", "wait for another"),
    ],
)
def test_mistakes_are_refused_with_nothing_written(braise, override, message):
    assert message in braise.refuses(*run_words(braise, override))
    assert not (braise.folder / "results").exists()


def test_any_run_name_gives_a_job_name_that_kubeflow_admits(braise):
    names = [
        "hf-llama3_2-1B",
        "1a.b",
        "___",
        "日本",
        "中国",
        "x" * 80,
        "x" * 81,
        *awkward_strings(1, 12, "\n\r\x1b\t\\"),
    ]
    found = {}
    for name in names:
        recipe = json.loads(tiny_recipe(braise.folder).read_text())
        path = write_config(braise.folder / "named.yaml", {**recipe, "run": {"name": name}})
        words = ["run", path, "cluster=k8s", "container=img", "trainer.num_nodes=1000", "--dry-run"]
        objects = read_manifests(braise.json(*words)["files"])
        assert_kubeflow_would_admit(objects["PyTorchJob"])
        assert frozen(objects)["name"] == name
        found[name] = objects["PyTorchJob"]["metadata"]["name"]
    assert found["hf-llama3_2-1B"] == "hf-llama3-2-1b"
    assert len({found[name] for name in names[:7]}) == 7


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


def test_the_manuals_have_every_option_and_key(braise):
    manual = (ROOT / "docs" / "hyperpod-commands.md").read_text()
    commands = ["start-job", "list-jobs", "get-job", "cancel-job", "list-pods", "get-log", "exec"]
    for command in [*commands, "patch-job suspend", "get-clusters", "connect-cluster"]:
        options = re.findall(
            r"^  (?:-\w, )?(--[a-z-]+)", braise(*command.split(), "--help").stdout, re.MULTILINE
        )
        assert "--debug" in options
        assert [option for option in options if not re.search(f"`{option}[ `]", manual)] == []
    keys = re.search(r"it takes (.*)", braise.refuses(*run_words(braise, "+cluster.zzzzzzzz=1")))[1].split(
        ", "
    )
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_a_job_that_would_lose_its_model_is_refused(braise):
    braise.env |= aws_environment(free_ports(1)[0])
    data = ["model.data.use_synthetic_data=false", "model.data.train_dir=/data/train"]
    memory = "cluster.volumes=[{volumeName:shm,hostPath:/dev/shm,mountPath:/dev/shm}]"
    for places in ([], [memory], [CLAIM, "exp_manager.checkpoint_dir=/saves"]):
        assert "would be lost with the pods" in braise.refuses(*run_words(braise, *data, *places)[:-1])
    for place in (CLAIM, "exp_manager.checkpoint_dir=s3://bucket/run"):
        errors = braise(*run_words(braise, *data, place)[:-1], status=1).stderr
        assert "kubectl" in errors and "lost" not in errors.lower()


def test_only_an_override_gives_up_a_run_s_results(braise):
    """Four of upstream's files turn the last export off."""
    data = ["model.data.use_synthetic_data=false", "model.data.train_dir=/data/train"]
    words = run_words(braise, *data)
    recipe = yaml.safe_load(words[1].read_text())
    write_config(words[1], recipe | {"exp_manager": {"export_full_model": {"save_last": False}}})
    assert "would be lost with the pods" in braise.refuses(*words[:-1])
    unused = [CLAIM, "exp_manager.exp_dir=/run", "exp_manager.export_full_model.final_export_dir=/data/model"]
    assert "would be lost with the pods" in braise.refuses(*words[:-1], *unused)
    assert not (braise.folder / "results").exists()
    assert needed_keys(braise.json(*words, *unused)) == ["exp_manager.exp_dir"]
    assert needed_keys(braise.json(*words, "exp_manager.export_full_model.save_last=false")) == []


def test_a_dry_run_marks_what_a_submission_still_needs(braise):
    data = ["model.data.use_synthetic_data=false", "model.data.train_dir=/data/train"]
    words = run_words(braise, *data, "container=null")
    refusal = braise.refuses(*words[:-1])
    assert not (braise.folder / "results").exists()
    result = braise(*words, "--json")
    report = json.loads(result.stdout)
    assert needed_keys(report) == ["container", "cluster.persistent_volume_claims"]
    assert all(need["message"] in refusal and need["message"] in result.stderr for need in report["needs"])
    job = read_manifests(report["files"])["PyTorchJob"]
    assert container_of(job)["image"] == "placeholder.invalid/set-container"
    claim = pod_template(job)["spec"]["volumes"][0]["persistentVolumeClaim"]
    assert claim == {"claimName": "placeholder-for-results"}

    whole = braise.json(*run_words(braise, *data, CLAIM))
    assert whole["needs"] == [] and "placeholder" not in json.dumps(read_manifests(whole["files"]))


def test_a_pod_that_is_always_killed_ends_the_job(braise):
    claim = f"cluster.persistent_volume_claims=[{{claimName:a,mountPath:{braise.folder}}}]"
    (braise.folder / "submission.json").write_text(
        json.dumps(frozen(render(braise, claim, "trainer.num_nodes=2", "trainer.accelerator=cpu")))
    )
    # It waits for a node 0 that never comes.
    place = {"NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}

    def counted():
        return sum(file.stat().st_size for file in braise.folder.glob("results/.starts-*"))

    for starts in range(1, 11):
        with subprocess.Popen([BIN / "braise", "node", braise.folder], env=braise.env | place) as pod:
            wait_for(lambda: counted() == starts, "the start", pause=0.02)  # noqa: B023
            pod.kill()
    assert "killed or evicted 10 times" in braise("node", braise.folder, env=place, status=3).stderr
