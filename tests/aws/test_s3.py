"""s3:// paths, against a real S3 server."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
from support.clusters.aws import RECIPE, TEXT, Seaweed, Tap, aws_environment, free_ports, metrics
from support.clusters.servers import may_unshare, unavailable, wait_for
from support.models import save_tiny_llama
from support.programs import BIN, PRINT_PEAK, ROOT, Braise

SAVES = "exp_manager.checkpoint_callback_params"
FINAL = "exp_manager.export_full_model.final_export_dir"
# Its checkpoints take three parts.
WIDE = ["model.hidden_size=256", "model.intermediate_size=768"]
RANK_FILES = ["rank_0.safetensors", "rank_1.safetensors"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    yield server
    server.kill()


class Site:
    """A folder of the bucket for one test, and hosts that have nothing else in common."""

    def __init__(self, server, folder):
        self.server, self.folder, self.tap = server, folder, Tap(server.port)
        self.prefix = folder.name
        self.address = f"s3://bucket/{self.prefix}"
        self.put("data/text.txt", TEXT.encode())
        self.data = f"model.data.train_dir={self.address}/data"
        self.words = ["run", "recipe.yaml", self.data, f"exp_manager.checkpoint_dir={self.address}/run"]

    def host(self, name):
        host = Braise(self.folder / name)
        host.folder.mkdir()
        host.env |= aws_environment(self.tap.port)
        host.run = host.folder / "results/test"
        (host.folder / "recipe.yaml").write_text(RECIPE)
        return host

    def unbroken(self, *overrides):
        """The folder of the same run, with no bucket."""
        host = self.host("unbroken")
        (host.folder / "text.txt").write_text(TEXT)
        host("run", "recipe.yaml", "model.data.train_dir=text.txt", *overrides)
        return host.run

    def put(self, key, body):
        self.server.put(f"{self.prefix}/{key}", body)

    def get(self, key):
        return self.server.get(f"{self.prefix}/{key}")

    def remove(self, key):
        self.server.send("DELETE", f"{self.prefix}/{key}")

    def keys(self, folder):
        return self.server.keys(f"{self.prefix}/{folder}")

    def whole_steps(self):
        return [int(key[5:-14]) for key in self.keys("run/sharded") if key.endswith("/manifest.json")]

    def check_order_of_requests(self, ranks):
        """A manifest follows all files of its step, and is removed only after a later one was written."""
        sent, whole = set(), [0]
        for line in self.tap.requests:
            if found := re.match(r"(PUT|POST|DELETE) \S*/step_(\d+)/(rank_\d+|manifest)\.", line):
                method, step, file = found[1], int(found[2]), found[3]
                if file != "manifest":
                    sent.add((step, file))
                elif method == "DELETE":
                    assert max(whole) > step
                else:
                    assert {(step, f"rank_{rank}") for rank in range(ranks)} <= sent
                    whole.append(step)
        assert len(whole) > 1


@pytest.fixture
def site(server, tmp_path):
    server.start()
    site = Site(server, tmp_path)
    yield site
    site.tap.close()


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


def test_a_new_host_resumes_from_the_bucket_alone(site):
    site.host("first")(*site.words, "trainer.max_steps=3")
    assert site.keys("run/sharded") == ["step_3/manifest.json", "step_3/rank_0.safetensors"]
    second = site.host("second")
    second(*site.words, f"{FINAL}={site.address}/final")

    unbroken = site.unbroken()
    assert site.get("final/model.safetensors") == weights(second.run) == weights(unbroken)
    assert metrics(second.run) == metrics(unbroken)
    assert site.get("run/metrics.jsonl") == (second.run / "metrics.jsonl").read_bytes()
    assert site.keys("run/sharded") == ["step_6/manifest.json", "step_6/rank_0.safetensors"]
    assert "model.safetensors" in site.keys("run/full/steps_3")
    assert [line for line in site.tap.requests if re.match(r"PUT .*/final/\w", line)][-1].endswith(
        "/config.json"
    )
    site.check_order_of_requests(ranks=1)


def test_a_new_host_ships_the_best_step_of_an_earlier_one(site):
    site.put("held/text.txt", "Ж".encode() * 200)  # Training makes these bytes ever less likely.
    best = (f"{SAVES}.monitor=val_loss", "trainer.val_check_interval=1")
    best += (f"model.data.val_dir={site.address}/held", "trainer.limit_val_batches=2")
    site.host("first")(*site.words, *best, "trainer.max_steps=4")
    second = site.host("second")
    assert second.json(*site.words, *best)["outcome"]["step"] < 4
    assert weights(second.run) == weights(site.unbroken(*best))


def test_nothing_is_lost_when_the_server_stops_in_mid_upload(site):
    first = site.host("first")
    first(*site.words, *WIDE, "trainer.max_steps=2")
    site.tap.before = lambda line: "partNumber=2" in line and site.server.kill()
    failed = first(*site.words, *WIDE, "trainer.max_steps=4", status=1, env={"BRAISE_S3_PATIENCE": "1"})
    assert site.server.process is None
    assert "Finished" not in failed.stdout and "Run the same command" in failed.stderr
    assert (first.run / "checkpoints/sharded/step_4/manifest.json").exists()

    site.tap.before = lambda line: None
    site.server.start()
    assert site.whole_steps() == [2]
    # Had the first host died, a new one would go on from the last whole checkpoint.
    second = site.host("second")
    start = f"exp_manager.resume_from_checkpoint={site.address}/run/sharded/step_2"
    second("run", "recipe.yaml", site.data, start, *WIDE)
    assert [step for step, _ in metrics(second.run)] == [3, 4, 5, 6]
    # It is alive, and sends what it has kept.
    assert first.json(*site.words, *WIDE, "trainer.max_steps=4")["status"] == "already_finished"
    assert site.whole_steps() == [4]
    third = site.host("third")
    assert "run/sharded/step_4" in third(*site.words, *WIDE).stderr
    assert weights(second.run) == weights(third.run) == weights(site.unbroken(*WIDE))


@pytest.mark.full
def test_a_run_waits_out_an_outage(site):
    host = site.host("host")
    site.tap.before = lambda line: "rank_0.safetensors" in line and site.server.kill()
    with subprocess.Popen(
        [BIN / "braise", *site.words], cwd=host.folder, env=host.env, stderr=subprocess.PIPE
    ) as run:
        assert any(b"will be tried again" in line for line in run.stderr)
        site.tap.before = lambda line: None
        site.server.start()
        errors = run.stderr.read()
    assert run.returncode == 0, errors
    assert site.whole_steps() == [6]
    assert site.get("run/full/steps_6/model.safetensors") == weights(host.run)


def test_a_checkpoint_that_is_pruned_in_mid_upload_arrives_whole(site):
    host = site.host("host")
    held = []

    def hold_until_pruned(line):
        if not held and (found := re.match(r"PUT .*/(sharded/step_\d+)/rank_0", line)):
            held.append(found[1])
            wait_for(lambda: not (host.run / "checkpoints" / found[1]).exists(), "the pruning", seconds=25)

    site.tap.before = hold_until_pruned
    errors = host(
        *site.words, "trainer.devices=2", "trainer.max_steps=300", f"{SAVES}.every_n_train_steps=30"
    ).stderr
    assert held != ["sharded/step_300"] and f"Uploaded {site.address}/run/{held[0]}\n" in errors
    assert site.whole_steps() == [300]
    assert not list(host.run.glob("checkpoints/.uploading*"))
    site.check_order_of_requests(ranks=2)


def test_a_damaged_checkpoint_in_the_bucket_is_skipped_loudly(site):
    words = [*site.words, f"{SAVES}.save_top_k=2"]
    first = site.host("first")
    first(*words)
    assert site.whole_steps() == [4, 6]

    def flip_a_byte(key):
        damaged = bytearray(site.get(key))
        damaged[-5] ^= 1
        site.put(key, damaged)

    flip_a_byte("run/sharded/step_6/rank_0.safetensors")
    second = site.host("second")
    assert re.search("damaged checkpoint.*going back to step 4.*step_6", second(*words).stderr)
    assert weights(second.run) == weights(first.run)
    assert site.get("run/sharded/step_6/rank_0.safetensors") == (
        (first.run / "checkpoints/sharded/step_6/rank_0.safetensors").read_bytes()
    )

    flip_a_byte("run/sharded/step_6/manifest.json")
    site.remove("run/sharded/step_4/rank_0.safetensors")
    assert "no whole checkpoint" in site.host("third").refuses(*words)


@pytest.mark.full
def test_a_model_and_an_adapter_go_to_the_bucket_and_come_back(site):
    first = site.host("first")
    first("run", "recipe.yaml", site.data, f"{FINAL}={site.address}/base")
    lora = ["run", "recipe.yaml", site.data, "model.peft.peft_type=lora"]
    runs = {}
    for name, base in (("remote", f"{site.address}/base"), ("local", first.run / "model")):
        host = site.host(name)
        model = f"model.hf_model_name_or_path={base}"
        host(*lora, model, f"exp_manager.checkpoint_dir={site.address}/{name}")
        adapter = f"{site.address}/remote/peft_full/steps_6" if name == "remote" else host.run / "adapter"
        host(*lora, model, "run.name=more", f"model.peft.initial_adapter={adapter}")
        runs[name] = host.folder / "results/more"
    assert weights(runs["remote"]) == weights(runs["local"]) != weights(first.run)
    assert "final-model/config.json" in site.keys("remote/peft_full/steps_6")


def test_a_teacher_comes_from_the_bucket(site):
    first = site.host("first")
    first("run", "recipe.yaml", site.data, f"{FINAL}={site.address}/teacher")
    hosts = [site.host("remote"), site.host("local")]
    for host, teacher in zip(hosts, (f"{site.address}/teacher", first.run / "model"), strict=True):
        host(
            "run",
            "recipe.yaml",
            site.data,
            "model.objective.name=distill",
            f"model.objective.teacher={teacher}",
        )
    assert weights(hosts[0].run) == weights(hosts[1].run) != weights(first.run)


def test_only_the_weights_that_the_index_names_are_fetched(site):
    base = save_tiny_llama(site.folder / "base", max_shard_size="200KB")
    for path in base.iterdir():
        site.put(f"base/{path.name}", path.read_bytes())
    site.put("base/consolidated.safetensors", b"The same weights again")
    host = site.host("host")
    words = ["fine-tuning/lora", site.data, "model.data.tokenizer_name=bytes", "trainer.max_steps=1"]
    host("run", *words, f"model.hf_model_name_or_path={site.address}/base")
    assert len(list(base.glob("*.safetensors"))) > 1
    assert not any("consolidated" in line for line in site.tap.requests)


def test_copies_of_data_follow_the_bucket(site):
    host = site.host("host")

    def records(source):
        shown = host.json("data", "preview", "recipe.yaml", f"model.data.train_dir='{site.address}/{source}'")
        return [bytes(id for id in record["input_ids"] if id < 256).decode() for record in shown]

    for name, text in (("a b+é.jsonl", "one"), ("deep/c.jsonl", "two"), ("d.json", "three")):
        site.put(f"set/{name}", json.dumps({"text": text}).encode())
    assert records("set/*.jsonl") == records("set/a b+é.jsonl") == ["one"]
    assert not any(line.startswith("GET") and line.endswith("d.json") for line in site.tap.requests)
    assert records("set/**/*.{jsonl,csv}") == ["one", "two"]
    assert records("set/") == ["one", "three", "two"]
    site.put("set/a b+é.jsonl", json.dumps({"text": "uno"}).encode())
    site.remove("set/deep/c.jsonl")
    assert records("set") == ["uno", "three"]

    def needs_no_download():
        site.tap.requests.clear()
        return records("set") and not any(
            line.startswith("GET /bucket/") and "?" not in line for line in site.tap.requests
        )

    wait_for(needs_no_download, "the copies to be trusted", seconds=30, pause=1)


def test_a_resume_does_without_data_that_has_left_the_bucket(site):
    host = site.host("host")
    host(*site.words, "trainer.max_steps=1")
    for key in site.keys("data"):
        site.remove(f"data/{key}")
    assert host.json(*site.words, "trainer.max_steps=2")["step"] == 2


def test_mistakes_are_refused_before_training(site):
    site.host("first")(*site.words)
    before = {key: site.get(f"run/{key}") for key in site.keys("run")}
    host = site.host("host")
    for overrides, message in [
        (["run.name=other"], "another run, named test"),
        (["--fresh"], "move nothing aside in a bucket"),
        (["model.optim.lr=0.5"], "model.optim.lr"),
        ([f"model.data.train_dir={site.address}/absent"], f"nothing at {site.address}/absent"),
        ([f"model.hf_model_name_or_path={site.address}/data"], "no model"),
        ([f"{FINAL}={site.address}/data"], "did not write"),
        ([f"{FINAL}={site.address}"], "holds exp_manager.checkpoint_dir"),
        ([f"exp_manager.exp_dir={site.address}/x"], "exp_manager.checkpoint_dir"),
        (["model.data.val_dir=gs://bucket/x"], "s3://"),
        (["model.data.val_dir=s3://bucket/../x"], "model.data.val_dir"),
        (["model.data.val_dir=s3://key:hunter2@bucket/x"], "bucket's name"),
    ]:
        assert message in host.refuses(*site.words, *overrides)
    assert "ACCESS_DENIED" in host.refuses(*site.words, env=aws_environment(site.tap.port, "reader"))
    assert {key: site.get(f"run/{key}") for key in site.keys("run")} == before


@pytest.mark.full
def test_a_large_object_passes_through_little_memory(site):
    host = site.host("host")
    host(*site.words)
    size = 400 << 20
    # Only an export's own files are uploaded, and only files of some kinds are fetched.
    export = host.run / "checkpoints/full/steps_6"
    with (export / "large.json").open("wb") as large:
        large.truncate(size)
    record = json.loads((export / ".braise-export.json").read_text())
    record["stamps"]["large.json"] = ""
    (export / ".braise-export.json").write_text(json.dumps(record))
    other = site.host("other")
    model = f"model.hf_model_name_or_path={site.address}/run/full/steps_6"
    # The engine is not the one to be measured, so it has nothing to do.
    for place, words in ((host, site.words), (other, ["run", "recipe.yaml", site.data, model, "--dry-run"])):
        command = [sys.executable, "-c", PRINT_PEAK, BIN / "braise", *words]
        assert int(subprocess.check_output(command, cwd=place.folder, env=place.env)) * 1024 < 0.75 * size
    assert next(other.folder.rglob("large.json")).stat().st_size == size


@pytest.fixture
def train(site):
    """Gives a function that trains on two new hosts, and returns their disks."""
    if not may_unshare():
        unavailable("hosts with disks of their own need root")
    submitter = site.host("submitter")
    disk = site.folder / "disk"
    disk.mkdir()

    def train(generation, steps, *overrides, first_disk=None):
        cluster = [
            "cluster=slurm",
            "trainer.num_nodes=2",
            f"base_results_dir={disk}",
            f"trainer.max_steps={steps}",
        ]
        files = submitter.json(*site.words, *cluster, *overrides, "--dry-run")["files"]
        frozen = site.folder / generation
        frozen.mkdir()
        shutil.copy(next(file for file in files if file.endswith("submission.json")), frozen)
        disks = [first_disk or site.host(f"{generation}0").folder, site.host(f"{generation}1").folder]
        place = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
        script = 'mount --bind "$1" "$2" && exec "$3" node "$4"'
        nodes = [
            subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", script, "sh", own, disk, BIN / "braise", frozen],
                env=submitter.env | place | {"NODE_RANK": str(rank)},
            )
            for rank, own in enumerate(disks)
        ]
        assert [node.wait(timeout=300) for node in nodes] == [0, 0]
        return disks

    return train


def test_two_hosts_each_send_and_fetch_their_own_files(site, train):
    train("old", 4)
    assert site.keys("run/sharded") == [f"step_4/{file}" for file in ("manifest.json", *RANK_FILES)]
    disks = train("new", 6)
    for file in RANK_FILES:
        assert (
            sum(line.startswith("GET") and line.endswith(f"step_4/{file}") for line in site.tap.requests) == 1
        )
    assert [[file.name for file in own.glob("test/checkpoints/sharded/step_6/rank*")] for own in disks] == [
        [file] for file in RANK_FILES
    ]
    unbroken = site.unbroken("trainer.devices=2")
    assert site.get("run/full/steps_6/model.safetensors") == weights(unbroken)
    assert metrics(disks[0] / "test") == metrics(unbroken)
    assert site.whole_steps() == [6] and site.keys("run/.uploads") == []
    site.check_order_of_requests(ranks=2)


def test_a_host_lost_before_the_first_upload_ended_starts_the_run_again(site, train):
    survivor = train("old", 2)[0]
    for file in ("manifest.json", "rank_1.safetensors"):
        site.remove(f"run/sharded/step_2/{file}")
    train("new", 6, first_disk=survivor)
    assert (survivor / "test/checkpoints/sharded/damaged_1_step_2/rank_0.safetensors").exists()
    assert site.get("run/full/steps_6/model.safetensors") == weights(site.unbroken("trainer.devices=2"))


def test_all_hosts_go_back_when_one_finds_its_file_damaged(site, train):
    keep = f"{SAVES}.save_top_k=2"
    train("old", 4, keep)
    manifest = site.get("run/sharded/step_4/manifest.json")
    site.put("run/sharded/step_4/rank_1.safetensors", site.get("run/sharded/step_2/rank_1.safetensors"))
    train("new", 5, keep)
    assert site.get("run/sharded/step_4/damaged-manifest.json") == manifest
    unbroken = site.unbroken("trainer.devices=2", "trainer.max_steps=5")
    assert site.get("run/full/steps_5/model.safetensors") == weights(unbroken)


def test_an_old_host_does_not_pass_its_export_off_as_the_last(site):
    words = [*site.words, f"{FINAL}={site.address}/final"]
    old, new = site.host("old"), site.host("new")
    old(*words, "trainer.max_steps=2")
    new(*words)
    assert old.json(*words)["status"] == "already_finished"
    assert site.get("final/model.safetensors") == weights(old.run) == weights(new.run)


def test_a_late_write_of_the_metrics_does_not_stop_the_heir(site):
    """A job that was paused in an upload ends that request when it wakes."""
    site.host("first")(*site.words, "trainer.max_steps=3")
    late = [site.get("run/metrics.jsonl") + b'{"step": 4, "loss": 9.0, "grad_norm": 1.0}\n']

    def replace_once(line):
        if line.startswith("GET") and line.endswith("metrics.jsonl") and late and fetched():
            site.put("run/metrics.jsonl", late.pop())

    def fetched():
        return any(heir.run.rglob("manifest.json"))

    heir = site.host("heir")
    site.tap.before = replace_once
    heir(*site.words)
    assert not late and metrics(heir.run) == metrics(site.unbroken())


def read_until(process, words):
    line = b""
    for line in process.stderr:
        if words in line:
            return
    pytest.fail(f"it ended without {words}, after {line}")


@pytest.mark.full
def test_one_live_job_to_an_address(site):
    first, second = site.host("first"), site.host("second")
    endless = [*site.words, "trainer.max_steps=1000000", f"{SAVES}.every_n_train_steps=20"]
    with (
        (first.folder / "log").open("w") as log,
        subprocess.Popen([BIN / "braise", *endless], cwd=first.folder, env=first.env, stderr=log) as run,
    ):
        try:
            wait_for(site.whole_steps, "a checkpoint")
            assert "in use by a live job" in second.refuses(*endless)

            run.send_signal(signal.SIGSTOP)
            with subprocess.Popen(
                [BIN / "braise", *endless], cwd=second.folder, env=second.env, stderr=subprocess.PIPE
            ) as heir:
                read_until(heir, b"no sign of life")
                read_until(heir, b"Fetched")
                run.send_signal(signal.SIGCONT)
                read_until(heir, b"Uploaded")
                status = run.wait(timeout=120)
                heir.terminate()
                heir.stderr.read()
        finally:
            run.kill()
    assert status == 1 and "another job took" in (first.folder / "log").read_text()
    assert max(site.whole_steps()) == metrics(second.run)[-1][0]
    assert site.keys("run/.claim") == []


def test_the_export_of_an_earlier_end_is_replaced(site):
    words = [*site.words, f"{FINAL}={site.address}/final"]
    host = site.host("host")
    host(*words, "trainer.max_steps=2")
    # As if it were killed between the last save and the export.
    host(*words, "exp_manager.export_full_model.save_last=false")
    host(*words)
    assert site.get("final/model.safetensors") == weights(site.unbroken())


def test_an_export_that_the_first_release_uploaded_is_replaced(site):
    record = (ROOT / "tests/stored/version-1-records/braise-upload.json").read_bytes()
    site.put("final/.braise-upload.json", record)
    for file in [*json.loads(record)["files"], "README.md"]:
        site.put(f"final/{file}", b"earlier")
    host = site.host("host")
    assert "did not write" in host.refuses(*site.words, f"{FINAL}={site.address}/final")
    host(*site.words, "trainer.max_steps=2")
    host(*site.words, f"{FINAL}={site.address}/final")
    assert site.get("final/model.safetensors") == weights(host.run)
    assert site.get("final/README.md") == b"earlier"
    assert "chat_template.jinja" not in site.keys("final")


def test_a_stored_record_of_version_2_tells_whose_an_export_is_and_what_has_changed(site):
    record = json.loads((ROOT / "tests/stored/version-2-records/braise-upload.json").read_text())
    host = site.host("host")
    host(*site.words, "trainer.max_steps=2")
    site.put("final/config.json", b"edited")
    own = {"identity": json.loads((host.run / "job.json").read_text())["id"]}
    for change, refusal in [({}, "did not write"), (own, "config.json has changed since")]:
        site.put("final/.braise-upload.json", json.dumps(record | change).encode())
        assert refusal in host.refuses(*site.words, f"{FINAL}={site.address}/final")
