"""Tracking, against a real MLflow server on loopback."""

import json
import socket
import subprocess
import sys

import pytest
from support.awkward import files_holding
from support.clusters.servers import SERVERS, Namespace, need, wait_for
from support.programs import BIN, read_metrics
from support.reward_servers import AWS_KEYS
from support.tiny import ENDLESS, MODEL, RUN, recipe_text, write_tiny

KEYS = "exp_manager.mlflow_logger_kwargs"
SERVER = "http://127.0.0.1:5000"
CALL = """
import sys, urllib.request
body = sys.stdin.read().encode() or None
request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
print(urllib.request.urlopen(request).read().decode())
"""
# Stands between Braise and the server, so that a test can open the way when it likes.
GATE = """
import socket, threading
def copy(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)
with socket.create_server(("127.0.0.1", 5001)) as gate:
    while True:
        pair = gate.accept()[0], socket.create_connection(("127.0.0.1", 5000))
        for ends in (pair, pair[::-1]):
            threading.Thread(target=copy, args=ends, daemon=True).start()
"""


# Stands for SageMaker's front: it passes on the calls that botocore would have signed alike.
FRONT = """
import hashlib, http.client, http.server, sys
import awscli
from botocore import auth, awsrequest, credentials
service, header, arn, *keys = sys.argv[1:]
class Front(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = self.headers["Authorization"]
        signed = given.partition("SignedHeaders=")[2].partition(",")[0].split(";")
        url = f"http://{self.headers['Host']}{self.path}"
        headers = {name: self.headers[name] for name in signed}
        request = awsrequest.AWSRequest(self.command, url, headers, body)
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = auth.SigV4Auth(credentials.Credentials(*keys), service, "eu-west-1")
        to_sign = signer.string_to_sign(request, signer.canonical_request(request))
        signature = signer.signature(to_sign, request)
        is_right = given.endswith(signature) and header in signed and self.headers[header] == arn
        is_right &= self.headers["X-Amz-Content-SHA256"] == hashlib.sha256(body).hexdigest()
        status, text = 403, b"{}"
        if is_right:
            server = http.client.HTTPConnection("127.0.0.1", 5000)
            server.request(self.command, self.path, body, {"Content-Type": "application/json"})
            reply = server.getresponse()
            status, text = reply.status, reply.read()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text)
    do_POST = do_GET
    def log_message(self, *_):
        pass
front = http.server.HTTPServer(("127.0.0.1", 0), Front)
open("front.port", "w").write(f"{front.server_port}\\n")
front.serve_forever()
"""


class Mlflow(Namespace):
    def __init__(self):
        program = need("mlflow")
        setup = (
            f"{program} server --backend-store-uri sqlite:///db --workers 1 --port 5000 >mlflow.log 2>&1 &"
        )
        super().__init__(
            setup, {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        )
        ready = (sys.executable, "-c", CALL, f"{SERVER}/health")
        wait_for(lambda: self.run(*ready, status=None).returncode == 0, self.logs, pause=1)

    def call(self, path, body=None):
        words = (sys.executable, "-c", CALL, f"{SERVER}/api/2.0/mlflow/{path}")
        return json.loads(self.run(*words, stdin=json.dumps(body) if body else "").stdout)

    def runs(self, name):
        experiments = self.call("experiments/search", {"max_results": 99})["experiments"]
        ids = [found["experiment_id"] for found in experiments if found["name"] == name]
        return self.call("runs/search", {"experiment_ids": ids}).get("runs", []) if ids else []

    def history(self, run, key):
        path = f"metrics/get-history?run_id={run['info']['run_id']}&metric_key={key}&max_results=25000"
        return sorted((point["step"], point["value"]) for point in self.call(path).get("metrics", []))


@pytest.fixture(scope="module")
def mlflow():
    with Mlflow() as server:
        yield server


@pytest.fixture(autouse=True)
def recipe(tmp_path):
    trainer = {"max_steps": 6, "log_every_n_steps": 1, "val_check_interval": 3, "limit_val_batches": 1}
    data = MODEL["data"] | {"val_dir": "text.txt"}
    write_tiny(tmp_path, recipe_text(trainer, lr_decay_iters=9, data=data), "one two three four " * 400)


def tracked(experiment, address=SERVER):
    on = "exp_manager.create_mlflow_logger=true"
    return (*RUN, on, f"{KEYS}.tracking_uri={address}", f"{KEYS}.experiment_name='{experiment}'")


def curve(run_dir, field):
    return [(line["step"], line[field]) for line in read_metrics(run_dir) if field in line]


def test_a_run_is_tracked_through_a_resume(mlflow, tmp_path, run_dir):
    braise, name = mlflow.braise(tmp_path), 'café & "more"?'
    words = (*tracked(name), f"{KEYS}.tags={{team:kitchen}}")
    secret = {"MLFLOW_TRACKING_TOKEN": "s3cr3t-t0ken"}
    assert "MLflow" not in braise(*words, env=secret).stderr
    braise(*words, "trainer.max_steps=9", env=secret)
    (run,) = mlflow.runs(name)
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "tiny")
    assert {"key": "team", "value": "kitchen"} in run["data"]["tags"]
    assert {"key": "model.max_context_width", "value": "16"} in run["data"]["params"]
    for field in ("loss", "val_loss", "lr"):
        assert mlflow.history(run, field) == curve(run_dir, field) != []
    assert not files_holding(secret["MLFLOW_TRACKING_TOKEN"], tmp_path)

    braise(*words, "--fresh")
    assert len(mlflow.runs(name)) == 2


def test_a_run_that_exists_already_is_logged_to(mlflow, tmp_path, run_dir):
    experiment = mlflow.call("experiments/create", {"name": "theirs"})
    run = mlflow.call("runs/create", experiment)["run"]
    mlflow.braise(tmp_path)(*tracked("unused"), f"{KEYS}.run_id='{run['info']['run_id']}'")
    assert mlflow.history(run, "loss") == curve(run_dir, "loss") != []
    assert mlflow.runs("unused") == []


@pytest.mark.parametrize(
    ("kind", "service", "header"),
    [
        ("mlflow-tracking-server", "sagemaker-mlflow", "x-mlflow-sm-tracking-server-arn"),
        ("mlflow-app", "sagemaker", "x-sm-mlflow-app-arn"),
    ],
)
def test_sagemakers_mlflow_is_reached_by_its_arn(mlflow, tmp_path, run_dir, kind, service, header):
    need("aws")
    arn, name = f"arn:aws:sagemaker:eu-west-1:123456789012:{kind}/mine", f"é & {kind}"
    front = (SERVERS / "bin" / "python", "-c", FRONT, service, header, arn, *AWS_KEYS.values())
    mlflow.run("sh", "-c", 'cd "$0"; "$@" >front.log 2>&1 &', tmp_path, *front)
    port = tmp_path / "front.port"
    wait_for(lambda: port.exists() and port.read_text().endswith("\n"), (tmp_path / "front.log").read_text)
    endpoint = {"SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT": f"http://127.0.0.1:{port.read_text().strip()}"}
    braise = mlflow.braise(tmp_path)
    assert "needs AWS credentials" in braise.refuses(*tracked(name, arn), env=endpoint)
    assert "MLflow" not in braise(*tracked(name, arn), env=endpoint | AWS_KEYS).stderr
    (run,) = mlflow.runs(name)
    assert mlflow.history(run, "loss") == curve(run_dir, "loss") != []
    assert not files_holding(AWS_KEYS["AWS_SECRET_ACCESS_KEY"], tmp_path)


def test_the_same_command_catches_up(mlflow, tmp_path, run_dir):
    braise = mlflow.braise(tmp_path)
    long = "trainer.max_steps=300"
    assert "sends them later" in braise(*tracked("later", "http://127.0.0.1:9"), long).stderr
    assert braise.json(*tracked("later"), long)["status"] == "already_finished"
    (run,) = mlflow.runs("later")
    assert mlflow.history(run, "loss") == curve(run_dir, "loss")


def test_a_server_that_comes_back_gets_what_it_missed(mlflow, tmp_path, run_dir):
    braise = mlflow.braise(tmp_path)
    words = (*tracked("back", "http://127.0.0.1:5001"), ENDLESS, "trainer.val_check_interval=500")
    # nsenter passes no signal on, so the run says who it is.
    script = 'echo $$ >pid; exec "$@"'
    command = [
        *braise.prefix,
        "sh",
        "-c",
        script,
        "-",
        BIN / "braise",
        *words,
        "trainer.log_every_n_steps=100",
    ]
    with subprocess.Popen(command, env=braise.env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as job:
        try:
            assert any(b"cannot send to MLflow" in line for line in job.stderr)
            mlflow.run("sh", "-c", '"$@" >/dev/null 2>&1 &', "-", sys.executable, "-c", GATE)
            assert any(b"has caught up" in line for line in job.stderr)
        finally:
            mlflow.run("sh", "-c", f"kill {(tmp_path / 'pid').read_text()}")
            job.communicate()
    (run,) = mlflow.runs("back")
    losses = curve(run_dir, "loss")
    assert run["info"]["status"] == "KILLED"
    assert mlflow.history(run, "loss") == sorted({losses[0], *losses[99::100], losses[-1]})


def test_a_server_that_never_replies_does_not_hold_the_run(braise):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        result = braise(*tracked("mute", f"http://127.0.0.1:{mute.getsockname()[1]}"), "--json")
    assert json.loads(result.stdout)["status"] == "finished"
    assert "sends them later" in result.stderr


def test_an_address_that_is_no_server_is_refused(braise):
    assert "http" in braise.refuses(*tracked("a", "./mlruns"))
    for arn in ("arn:aws:sagemaker:a.example.com:1:mlflow-app/b", "arn:aws:s3:::bucket/b"):
        assert "an ARN must be such as" in braise.refuses(*tracked("a", arn))
    assert "tracking_uri" in braise.refuses(*RUN, "exp_manager.create_mlflow_logger=true")
