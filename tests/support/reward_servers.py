"""A reward server on loopback, whose replies a test decides, and botocore as the judge of AWS requests."""

import contextlib
import json
import subprocess
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.clusters.servers import SERVERS, need

AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
    "AWS_SECRET_ACCESS_KEY": "secret/of+the-test",
    "AWS_SESSION_TOKEN": "session/token+1=",
}
# Builds the same call with botocore, which validates it against the service's model, and signs what was sent.
BOTOCORE = """
import json, sys
import awscli
from botocore import auth, awsrequest, credentials, serialize, session
service, operation, parameters, sent, keys, region = json.load(sys.stdin)
model = session.Session().get_service_model(service)
serializer = serialize.create_serializer(model.protocol)
built = serializer.serialize_to_request(parameters, model.operation_model(operation))
headers = {name.lower(): value for name, value in sent["headers"].items()}
signed = headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
url = f"http://{headers['host']}{sent['path']}"
request = awsrequest.AWSRequest("POST", url, {name: headers[name] for name in signed}, sent["body"].encode())
request.context["timestamp"] = headers["x-amz-date"]
signer = auth.SigV4Auth(credentials.Credentials(*keys), model.signing_name, region)
signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
call = [built["method"], built["url_path"], json.loads(built["body"])]
print(json.dumps([*call, signer.scope(request), signature, signed]))
"""


@dataclass
class Request:
    path: str
    headers: dict
    body: str
    attempt: int  # How often this body has come, from 1.

    @property
    def json(self):
        return json.loads(self.body)


@contextlib.contextmanager
def reward_server(reply):
    """Yields its address and its requests. `reply` gives a body, a status and a body, or None to hang up."""
    requests = []
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            with lock:
                requests.append(
                    request := Request(
                        self.path,
                        dict(self.headers),
                        body,
                        1 + sum(earlier.body == body for earlier in requests),
                    )
                )
            given = reply(request)
            if given is None:
                return
            status, answer = given if isinstance(given, tuple) else (200, given)
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def assert_botocore_agrees(request, service, operation, parameters, region):
    need("aws")
    given = json.dumps([service, operation, parameters, vars(request), list(AWS_KEYS.values()), region])
    result = subprocess.run(
        [SERVERS / "bin" / "python", "-c", BOTOCORE], input=given, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    method, path, body, scope, signature, signed = json.loads(result.stdout)
    assert (method, path, body) == ("POST", request.path, request.json)
    assert "x-amz-security-token" in signed
    assert (
        request.headers["Authorization"]
        == f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders={';'.join(signed)}, Signature={signature}"
    )
