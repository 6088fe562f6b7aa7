"""What `run cluster=k8s` renders. No cluster is involved."""

import json
import re
import subprocess

import pytest
import yaml
from support.awkward import awkward_strings, write_config
from support.catalog import needed_keys
from support.clusters.aws import aws_environment, free_ports
from support.clusters.kubernetes import (
    assert_kubeflow_would_admit,
    container_of,
    frozen,
    plain_variables,
    pod_template,
    read_manifests,
    required_labels,
    tiny_recipe,
    workers,
)
from support.clusters.servers import wait_for
from support.programs import BIN, ROOT

CLAIM = "cluster.persistent_volume_claims=[{claimName:fsx-claim,mountPath:data}]"


@pytest.fixture
def braise(braise):
    """With no kubectl to find, a dry run shows that it needs none."""
    braise.env["PATH"] = "/nowhere"
    return braise


def run_words(braise, *overrides):
    return ["run", tiny_recipe(braise.folder), "cluster=k8s", "container=img", *overrides, "--dry-run"]


def render(braise, *overrides):
    return read_manifests(braise.json(*run_words(braise, *overrides))["files"])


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
