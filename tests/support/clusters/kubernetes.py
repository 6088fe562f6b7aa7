"""A real Kubernetes control plane, and optionally a node that runs pods, inside a Namespace."""

import contextlib
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from support.awkward import write_config
from support.clusters.servers import PATH, Namespace, need, unavailable, wait_for
from support.programs import BIN, CACHE

IMAGE = "localhost/braise:test"

CONTROL_PLANE = r"""
mkdir bin; ln -s "$PROGRAMS"/{etcd,kube*,aws} bin
openssl genrsa -out sa.key 2048
printf '%s\n' admin,admin,1,system:masters scientist,scientist,2 >tokens.csv
etcd --data-dir etcd &>etcd.log &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
  --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC \
  --service-account-{key,signing-key}-file=sa.key --service-account-issuer=https://localhost \
  --service-cluster-ip-range=127.1.0.0/24 --disable-admission-plugins=ServiceAccount,TaintNodesByCondition \
  --kubelet-preferred-address-types=InternalIP &>api.log &
kubectl config set-cluster test --server=https://127.0.0.1:6443 \
  --certificate-authority=$DIR/certs/apiserver.crt
for user in admin scientist; do
  kubectl config set-credentials $user --token=$user
  kubectl config set-context $user --cluster=test --user=$user
done
kubectl config use-context admin
until kubectl get --raw /readyz &>/dev/null; do sleep 1; done
COMMON="--kubeconfig=$KUBECONFIG --secure-port=0 --leader-elect=false"
kube-controller-manager $COMMON --controllers=job,garbagecollector,endpointslice,persistentvolume-binder \
  &>controllers.log &
"""

CGROUPS = "cpu cpuacct cpuset memory devices freezer blkio pids"

# The image holds little but links into /usr, which pods mount from this machine.
NODE = r"""
kube-scheduler $COMMON &>scheduler.log &
for folder in /run /var/log /var/lib; do mount -t tmpfs tmpfs $folder; done
umount -R /sys/fs/cgroup; mount -t tmpfs tmpfs /sys/fs/cgroup
for name in $CGROUPS; do
  mkdir /sys/fs/cgroup/$name; mount -t cgroup -o $name cgroup /sys/fs/cgroup/$name
done
# The kubelet rewrites these, which are the whole machine's, so it is given copies.
for key in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  copy=$(mktemp -p /run); cat /proc/sys/$key >$copy; mount --bind $copy /proc/sys/$key
done
mount --make-rshared /
ip link add br0 type bridge; ip addr add 10.88.0.1/24 dev br0; ip link set br0 up
mkdir -p image/{pause,etc} cni; mkdir -m 1777 image/tmp; cp /bin/busybox image/pause/sleep
for folder in bin lib lib64; do ln -s usr/$folder image/$folder; done
echo root:x:0:0::/root:/bin/sh >image/etc/passwd
tar -C image -cf layer.tar .
cat >image.json <<EOF
{"architecture": "amd64", "os": "linux",
 "config": {"Cmd": ["/pause/sleep", "86400"], "Env": ["PATH=$POD_PATH"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -c-64)"]}}
EOF
echo '[{"Config": "image.json", "RepoTags": ["'$IMAGE'"], "Layers": ["layer.tar"]}]' >manifest.json
tar cf image.tar manifest.json image.json layer.tar
cat >cni/test.conflist <<EOF
{"cniVersion": "0.4.0", "name": "test",
 "plugins": [{"type": "bridge", "bridge": "br0", "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}
EOF
cat >containerd.toml <<EOF
version = 2
root = "$DIR/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$IMAGE"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$DIR/cni"}
EOF
containerd -c containerd.toml &>containerd.log &
until ctr -n k8s.io images import image.tar; do kill -0 $!; sleep .5; done
cat >Corefile <<EOF
.:53 {
  bind 10.88.0.1
  kubernetes cluster.local {
    kubeconfig $KUBECONFIG admin
  }
}
EOF
"$COREDNS" &>dns.log &
kubelet --kubeconfig=$KUBECONFIG --root-dir=$DIR/kubelet --node-ip=10.88.0.1 --address=10.88.0.1 \
  --read-only-port=0 --container-runtime-endpoint=unix:///run/containerd/containerd.sock \
  --cgroups-per-qos=false --enforce-node-allocatable= --fail-swap-on=false --oom-score-adj=0 \
  --make-iptables-util-chains=false --image-gc-high-threshold=100 --eviction-hard='memory.available<10Mi' \
  --volume-plugin-dir=$DIR/plugins --cluster-dns=10.88.0.1 --cluster-domain=cluster.local &>kubelet.log &
until kubectl get node ctl &>/dev/null; do kill -0 $!; sleep 1; done
"""

# What a pod of IMAGE needs from this machine, as cluster.volumes.
PROGRAM_VOLUMES = [
    {"volumeName": name, "hostPath": str(path), "mountPath": str(path), "readOnly": True}
    for name, path in {"usr": "/usr", "environments": CACHE / "envs", "build": BIN.parent}.items()
]


def tiny_recipe(folder):
    """It needs no data, and names no cluster."""
    model = {
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "max_context_width": 64,
        "data": {"tokenizer_name": "bytes", "use_synthetic_data": True},
    }
    return write_config(folder / "tiny.yaml", {"trainer": {"precision": 32, "max_steps": 8}, "model": model})


def resource(kind, name, version="v1", labels=None, **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}, **fields}


def pytorch_job_definition(test_data):
    text = (test_data / "kubeflow" / "pytorchjobs-crd.yaml").read_text()
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def kueue_definition(kind, plural, scope):
    """It takes any content, since we do not have Kueue's own definitions."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "kueue.x-k8s.io",
        "scope": scope,
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    return resource(
        "CustomResourceDefinition", f"{plural}.kueue.x-k8s.io", "apiextensions.k8s.io/v1", spec=spec
    )


class Cluster(Namespace):
    def __init__(self, with_node=False):
        need("openssl")
        env = {
            "PATH": f"$DIR/bin:{PATH}",
            "PROGRAMS": str(Path(need("kube-apiserver")).parent),
            "KUBECONFIG": "$DIR/kubeconfig",
            "KUBECACHEDIR": "$DIR/cache",
        }
        if with_node:
            for program in ("kubelet", "containerd", "runc", "busybox"):
                need(program)
            if not Path("/sys/fs/cgroup/memory").is_dir() or not Path("/usr/lib/cni").is_dir():
                unavailable("the test node needs version 1 of cgroups, and containernetworking-plugins")
            path = f"{BIN}:{CACHE}/envs/tools/bin:/usr/bin"
            env.update(COREDNS=need("coredns"), CGROUPS=CGROUPS, IMAGE=IMAGE, POD_PATH=path)
        self.with_node = with_node
        self.numbers = itertools.count()
        super().__init__(CONTROL_PLANE + (NODE if with_node else ""), env)

    def kubectl(self, *words, **options):
        return self.run("kubectl", *words, **options).stdout

    def get(self, *words):
        found = json.loads(self.kubectl("get", *words, "--output=json"))
        return found.get("items", found)

    def create(self, *objects, space="default", flags=()):
        text = "\n".join(json.dumps(entry) for entry in objects)
        self.kubectl("create", "-n", space, "--filename=-", *flags, stdin=text)

    def define(self, *definitions):
        self.create(*definitions)
        spec = definitions[-1]["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}"
        wait_for(lambda: spec["names"]["plural"] in self.kubectl("get", "--raw", path, status=None), path)

    def install_kubeflow(self, test_data):
        self.define(pytorch_job_definition(test_data))

    def install_trainer(self, folder):
        packages = ["kubeflow-trainer-api==2.3.0", "pydantic==2.12.5"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
        subprocess.run([*pip, *packages], check=True)
        program = [sys.executable, "-P", Path(__file__).with_name("trainer_definitions.py")]
        built_in = self.kubectl("get", "--raw", "/openapi/v3/apis/batch/v1")
        lines = subprocess.check_output(program, input=built_in, env={"PYTHONPATH": str(folder)}, text=True)
        for line in lines.splitlines():
            self.define(json.loads(line))

    def remove_trainer(self):
        self.kubectl(
            "delete", "crd", *(f"{name}.trainer.kubeflow.org" for name in ("trainjobs", "trainingruntimes"))
        )

    def new_namespace(self, labels=None):
        name = f"team-{next(self.numbers)}"
        self.create(resource("Namespace", name, labels=labels))
        return name

    def set_status(self, space, target, status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "-n", space, target, "--subresource=status", "--type=merge", "--patch", patch)

    def client(self, folder):
        """The real program, with a kubeconfig and a record of jobs that are this test's alone."""
        braise = self.braise(folder)
        (folder / "kubeconfig").write_text(self.kubectl("config", "view", "--flatten"))
        braise.env.update(KUBECONFIG=str(folder / "kubeconfig"), XDG_STATE_HOME=str(folder / "state"))
        return braise

    def act_as_kubeflow(self, job):
        """Makes a PyTorchJob's pods and services by the operator's rules. The operator itself is not run."""
        name, space = job["metadata"]["name"], job["metadata"]["namespace"]
        workers = job["spec"]["pytorchReplicaSpecs"]["Worker"]
        objects = []
        for index in range(workers["replicas"]):
            own = {
                "training.kubeflow.org/job-name": name,
                "training.kubeflow.org/replica-type": "worker",
                "training.kubeflow.org/replica-index": str(index),
            }
            labels = {**workers["template"]["metadata"]["labels"], **own}
            objects += [
                resource("Pod", f"{name}-worker-{index}", labels=labels, spec=workers["template"]["spec"]),
                resource("Service", f"{name}-worker-{index}", spec={"clusterIP": "None", "selector": own}),
            ]
        self.create(*objects, space=space)

    def act_as_trainer(self, space):
        """Makes a TrainJob's Job and service, as its operator and JobSet would. Neither is run."""
        (job,), (runtime,) = (self.get(kind, "-n", space) for kind in ("trainjobs", "trainingruntimes"))
        assert job["spec"]["runtimeRef"]["name"] == runtime["metadata"]["name"]
        name = job["metadata"]["name"]
        (nodes,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
        made = resource("Job", f"{name}-{nodes['name']}-0", "batch/v1", spec=nodes["template"]["spec"])
        # The rules of the operator's webhook.
        assert nodes["template"]["metadata"]["labels"] == {
            "trainer.kubeflow.org/trainjob-ancestor-step": "trainer"
        }
        assert (nodes["replicas"], container_of(made)["name"]) == (1, "node")
        assert runtime["spec"]["mlPolicy"] == {"numNodes": made["spec"]["completions"]}
        member = {"jobset.sigs.k8s.io/jobset-name": name}
        pod_template(made)["metadata"]["labels"] |= member
        subdomain = runtime["spec"]["template"]["spec"].get("network", {}).get("subdomain", name)
        pod_template(made)["spec"]["subdomain"] = subdomain
        service = {"clusterIP": "None", "selector": member, "publishNotReadyAddresses": True}
        self.create(made, resource("Service", subdomain, spec=service), space=space)
        return made

    def close(self):
        super().close()
        # The containers' control groups outlive the namespaces, below our own. Only empty ones can go.
        for line in Path("/proc/self/cgroup").read_text().splitlines() if self.with_node else []:
            _, name, path = line.split(":", 2)
            ours = Path(f"/sys/fs/cgroup/{name}{path}/k8s.io")
            for folder in [*ours.glob("*/"), ours]:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def read_manifests(files):
    """The objects of a submission by kind, from its list of files."""
    path = next(Path(file) for file in files if str(file).endswith("kubernetes.yaml"))
    return {entry["kind"]: entry for entry in yaml.safe_load_all(path.read_text())}


def pod_template(job):
    spec = job["spec"]
    return (spec["pytorchReplicaSpecs"]["Worker"] if job["kind"] == "PyTorchJob" else spec)["template"]


def container_of(job):
    (container,) = pod_template(job)["spec"]["containers"]
    return container


def expanded(text, known):
    """By the rule of the API's reference: $$ is $, and $(NAME) is an earlier variable."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[1] is None else known.get(match[1], match[0]), text
    )


def plain_variables(job):
    """As the container gets them."""
    known = {}
    for entry in container_of(job)["env"]:
        if "valueFrom" not in entry:
            known[entry["name"]] = expanded(entry.get("value", ""), known)
    return known


def assert_kubeflow_would_admit(job):
    """The rules of the operator's validating webhook, which the definition alone does not carry."""
    assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", job["metadata"]["name"])
    for kind, replicas in job["spec"]["pytorchReplicaSpecs"].items():
        assert kind in ("Master", "Worker")
        assert len(f"{job['metadata']['name']}-{kind}-{replicas['replicas'] - 1}") <= 63
        assert replicas["restartPolicy"] in ("Always", "OnFailure", "Never", "ExitCode")
        containers = replicas["template"]["spec"]["containers"]
        assert "pytorch" in [container["name"] for container in containers]
        assert all(container["image"] for container in containers)


def frozen(objects):
    return json.loads(objects["ConfigMap"]["data"]["submission.json"])


def workers(objects):
    return objects["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Worker"]


def required_labels(job):
    affinity = pod_template(job)["spec"]["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return {entry["key"]: entry["values"] for entry in term["matchExpressions"]}
