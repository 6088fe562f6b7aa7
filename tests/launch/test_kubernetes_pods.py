"""Real pods under a real kubelet. They need Debian's containerd, runc, containernetworking-plugins and
busybox-static; see docs/kubernetes.md."""

import json
import random
import shlex
import subprocess

import pytest
from support.awkward import awkward_strings, files_holding, write_config
from support.clusters.kubernetes import IMAGE, PROGRAM_VOLUMES, Cluster, resource, tiny_recipe
from support.clusters.launches import series
from support.clusters.servers import wait_for
from support.post_training import short_recipe
from support.programs import BIN, Braise, json_lines, write_json_lines

pytestmark = pytest.mark.full

STEPS = 300


@pytest.fixture(scope="module")
def cluster():
    with Cluster(with_node=True) as cluster:
        yield cluster


@pytest.fixture
def space(cluster):
    name = cluster.new_namespace()
    yield name
    cluster.kubectl("delete", "jobs,pods", "--all", "-n", name)


@pytest.fixture
def volume(cluster, space, tmp_path):
    """The folder behind the claim `shared`, which pods see at /shared and the submitter does not."""
    folder = tmp_path / "volume"
    folder.mkdir()
    size, common = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": space}
    cluster.create(
        resource(
            "PersistentVolume", space, spec={**common, "capacity": size, "hostPath": {"path": str(folder)}}
        ),
        resource("PersistentVolumeClaim", "shared", spec={**common, "resources": {"requests": size}}),
        space=space,
    )
    return folder


@pytest.fixture
def braise(cluster, space, volume, tmp_path):
    settings = {
        "namespace": space,
        "pullPolicy": "Never",
        "volumes": PROGRAM_VOLUMES,
        "persistent_volume_claims": [{"claimName": "shared", "mountPath": "/shared"}],
    }
    site = {
        "container": IMAGE,
        "instance_type": "generic",
        "env_vars": {"OMP_NUM_THREADS": 1},
        "cluster": settings,
    }
    braise = cluster.client(tmp_path)
    braise.env["BRAISE_SITE"] = str(write_config(tmp_path / "site.yaml", {"k8s": site}))
    return braise


def training(folder, data):
    overrides = [
        "trainer.accelerator=cpu",
        f"trainer.max_steps={STEPS}",
        "model.data.use_synthetic_data=false",
    ]
    return ["run", tiny_recipe(folder), *overrides, f"model.data.train_dir={data}"]


def write_texts(path):
    generator = random.Random(0)
    words = ["salt", "simmer", "onion", "slowly", "the", "pot"]
    return write_json_lines(path, [{"text": " ".join(generator.choices(words, k=40))} for _ in range(200)])


# The image has no Python.
SHELL_REWARD = r"""
while read -r line; do
  id=${line#*'"id":'}
  echo "{\"id\": ${id%%[,\}]*}, \"reward\": $((${#line} % 3))}"
done
"""


@pytest.mark.parametrize("name", ["dpo", "distill", "grpo"])
def test_post_training_in_two_pods_matches_the_local_run(braise, volume, tmp_path, name):
    (volume / "reward.sh").write_text(SHELL_REWARD)

    def words(place):
        return short_recipe(name, volume, place, f"{{command: [sh, {place}/reward.sh]}}")

    Braise(tmp_path)(*words(volume))
    braise(*words("/shared"), "cluster=k8s", "trainer.num_nodes=2")
    braise("logs", "-f")
    assert braise.json("status")["state"] == "completed", braise("logs").stdout
    assert series(volume, name) == pytest.approx(series(tmp_path, name), rel=1e-4)


def test_the_two_pods_of_a_train_job_match_the_local_run(cluster, braise, space, volume, tmp_path):
    Braise(tmp_path)(*short_recipe("dpo", volume, volume, ""))
    cluster.install_trainer(tmp_path / "packages")
    try:
        braise(*short_recipe("dpo", volume, "/shared", ""), "cluster=k8s", "trainer.num_nodes=2")
        job = f"job/{cluster.act_as_trainer(space)['metadata']['name']}"
        wait_for(
            lambda: cluster.get(job, "-n", space)["status"].get("succeeded") == 2,
            lambda: braise("logs").stdout,
            seconds=400,
        )
        assert "Finished dpo" in braise("logs").stdout
    finally:
        cluster.remove_trainer()
    assert series(volume, "dpo") == pytest.approx(series(tmp_path, "dpo"), rel=1e-4)


def test_two_pods_train_and_outlive_the_deletion_of_one(cluster, braise, space, volume, tmp_path):
    data = write_texts(volume / "train.jsonl")
    braise(*training(tmp_path, "/shared/train.jsonl"), "cluster=k8s", "trainer.num_nodes=2")
    with (tmp_path / "followed").open("w") as followed:
        follower = subprocess.Popen(
            [*braise.prefix, BIN / "braise", "logs", "-f"], env=braise.env, stdout=followed
        )
    metrics = volume / "results" / "tiny" / "metrics.jsonl"
    wait_for(
        lambda: metrics.exists() and metrics.stat().st_size, lambda: braise("status").stdout + cluster.logs()
    )
    cluster.kubectl("delete", "pod", "-n", space, "--selector=batch.kubernetes.io/job-completion-index=1")
    (saved,) = (volume / "results" / "tiny" / "checkpoints").glob("*/step_*")
    assert 0 < int(saved.name[5:]) == len(json_lines(metrics.read_text())) < STEPS

    assert follower.wait(timeout=600) == 0
    status = braise.json("status")
    assert (status["state"], status["requeues"]) == ("completed", 1)
    log = braise("logs").stdout
    assert log == (tmp_path / "followed").read_text()
    assert log.count("starts job") == 2 and f"Finished tiny at step {STEPS}" in log
    assert braise("logs", "--tail", 1).stdout == log.splitlines(keepends=True)[-1]

    Braise(tmp_path)(*training(tmp_path, data), "trainer.devices=2", "base_results_dir=local")
    local = tmp_path / "local"
    losses = [
        [line["loss"] for line in json_lines(path.read_text())]
        for path in (metrics, local / "tiny" / "metrics.jsonl")
    ]
    assert losses[0] == losses[1] and len(losses[0]) == STEPS
    # The pods left one set of token shards on the volume, as one machine does.
    assert (
        len(list((volume / "results" / ".cache").glob("*/*")))
        == len(list((local / ".cache").glob("*/*")))
        > 0
    )


def test_bad_data_fails_the_job_without_a_restart(cluster, braise, space, volume, tmp_path):
    (volume / "train.jsonl").write_text('{"text": "a"}\n{"text": \n')
    words = [*training(tmp_path, "/shared/train.jsonl"), "cluster=k8s", "trainer.num_nodes=2"]
    braise(*words, "cluster.restartPolicy=OnFailure")
    wait_for(lambda: braise.json("status")["state"] == "failed", lambda: braise("status").stdout, pause=2)
    status = braise.json("status")
    assert (status["exit_status"], status["requeues"]) == (2, 0)
    assert "train.jsonl" in status["detail"]


SCRIPT = """
import json, os, sys, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
seen = {"total": total.item(), "words": sys.argv[1:], "variables": dict(os.environ)}
seen["variables"]["HF_TOKEN"] = seen["variables"]["HF_TOKEN"][::-1]
print("rank", dist.get_rank(), "is done", flush=True)
with open(f"/shared/{dist.get_rank()}.partial", "w") as file:
    json.dump(seen, file)
os.rename(file.name, f"/shared/{dist.get_rank()}.json")
time.sleep(600)
"""


def test_a_pytorch_script_from_git_as_a_pytorch_job(cluster, braise, space, volume, test_data):
    cluster.install_kubeflow(test_data)
    (volume / "code").mkdir()
    (volume / "code" / "train.py").write_text(SCRIPT)
    commit = "git init -qb main && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"
    subprocess.run(commit, shell=True, check=True, cwd=volume / "code")
    texts = [*awkward_strings(3, 30), "$(NNODES)$$(A0)$"]
    token = "marker-93be71d0 $(A0) $$ '\n"
    variables = {f"A{index}": text for index, text in enumerate(texts)}
    braise(
        *[
            "start-job",
            "--job-name",
            "ddp",
            "--image",
            IMAGE,
            "--pull-policy",
            "Never",
            "--label-selector",
            "{}",
        ],
        *["--entry-script", "train.py", "--script-args", shlex.join(texts), "--tasks-per-node", 1],
        *["--environment", json.dumps({**variables, "HF_TOKEN": token}), "--node-count", 2, "-n", space],
        *["--instance-type", "ml.m5.large", "--pre-script", "echo before"],
        *["--override-parameters", "git.repo_url_or_path=/shared/code git.branch=main"],
    )
    cluster.act_as_kubeflow(cluster.get("pytorchjob/ddp", "-n", space))
    reports = [volume / f"{rank}.json" for rank in range(2)]
    wait_for(lambda: all(path.exists() for path in reports), lambda: braise("logs").stdout, seconds=400)
    for path in reports:
        seen = json.loads(path.read_text())
        assert (seen["total"], seen["words"]) == (3, texts)
        assert {**variables, "HF_TOKEN": token[::-1]}.items() <= seen["variables"].items()

    job = ["--job-name", "ddp", "-n", space]
    log = braise("get-log", *job, "-p", "ddp-worker-1").stdout
    assert "before" in log and "rank 1 is done" in log and token[:15] not in log
    assert (
        braise("exec", *job, "--all-pods", "-", "echo $NODE_RANK").stdout
        == "ddp-worker-0\n0\nddp-worker-1\n1\n"
    )
    assert braise("exec", *job, "-p", "ddp-worker-1", "-", "printf", "%s|", "a b", "$x").stdout == "a b|$x|"
    failed = braise("exec", *job, "--json", "-p", "ddp-worker-0", "-", "exit 7", status=1)
    assert json.loads(failed.stdout)["pods"][0]["ExitCode"] == 7
    assert files_holding(token[:15], braise.folder) == []
