"""Submissions and the job commands against a real API server. No pod runs here."""

import json

import pytest
from support.awkward import awkward_strings, files_holding, write_config
from support.clusters.hyperpod import KUEUE, add_hyperpod_nodes, start_moto
from support.clusters.kubernetes import (
    Cluster,
    assert_kubeflow_would_admit,
    container_of,
    kueue_definition,
    plain_variables,
    pod_template,
    read_manifests,
    resource,
    tiny_recipe,
)
from support.clusters.servers import need, wait_for
from support.clusters.stand_ins import write_script

MANAGED = {
    "sagemaker.amazonaws.com/sagemaker-managed-queue": "true",
    "sagemaker.amazonaws.com/quota-allocation-id": "q7",
}
EVERY_KEY = {
    "custom_labels": {"example.com/team": "nlp", "on": 1},
    "annotations": {"note": "yes"},
    "queue_name": "queue",
    "service_account_name": "trainer",
    "priority_class_name": "system-node-critical",
    "persistent_volume_claims": [{"claimName": "fsx.claim", "mountPath": "data", "subPath": "a"}, None],
    "volumes": [{"volumeName": "disk", "hostPath": "/mnt", "mountPath": "/scratch", "readOnly": True}],
    "label_selector": {"required": {"a": ["b"], "c": "d"}, "preferred": {"e": ["f"]}, "weights": [5]},
    "node_selector": {"zone": 1},
    "tolerations": [{"key": "gpu"}, {"key": "a", "value": 1, "effect": "NoExecute", "tolerationSeconds": 5}],
    "resources": {"cpu": 90, "memory": "1800Gi", "hugepages-2Mi": "5120Mi"},
    "shm_size": "64Gi",
    "image_pull_secrets": ["registry", "registry"],
    "env_from_secrets": ["wandb"],
    "security_context": {"runAsUser": 1000, "fsGroup": 1000},
    "host_network": True,
    "termination_grace_seconds": 120,
    "active_deadline_seconds": 86400,
    "max_retry": 2,
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def braise(cluster, tmp_path):
    return cluster.client(tmp_path)


@pytest.fixture
def space(cluster):
    return cluster.new_namespace()


def run_words(braise, space, *overrides):
    return [
        "run",
        tiny_recipe(braise.folder),
        "cluster=k8s",
        "container=img",
        f"cluster.namespace={space}",
        *overrides,
    ]


def configure(braise, cluster, *words):
    cluster.kubectl("config", *words, env={"KUBECONFIG": braise.env["KUBECONFIG"]})


def grant(cluster, space, resources):
    cluster.kubectl("create", "role", "work", "-n", space, "--verb=*", f"--resource={resources}")
    cluster.kubectl("create", "rolebinding", "work", "-n", space, "--role=work", "--user=scientist")


def end_pod(cluster, pod, code, message=""):
    end = {"terminated": {"exitCode": code, "reason": "Error", "message": message}}
    status = {
        "name": "pytorch",
        "image": "img",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": end,
    }
    target = f"pod/{pod['metadata']['name']}"
    cluster.set_status(
        pod["metadata"]["namespace"], target, {"phase": "Failed", "containerStatuses": [status]}
    )


def assert_server_accepts(cluster, braise, kind, *overrides):
    site = write_config(braise.folder / "site.yaml", {"k8s": {"cluster": EVERY_KEY}})
    words = run_words(braise, "kube-system", "trainer.num_nodes=2", "trainer.devices=8", *overrides)
    files = braise.json(*words, "--dry-run", env={"BRAISE_SITE": str(site)})["files"]
    manifest = next(file for file in files if file.endswith("kubernetes.yaml"))
    strictly = ["--dry-run=server", "--validate=strict"]
    cluster.kubectl("create", *strictly, "--filename", manifest)
    job = read_manifests(files)[kind]
    template = pod_template(job)
    assert template["spec"]["hostNetwork"] and len(template["spec"]["tolerations"]) == 2
    pod = resource("Pod", "trial", labels=template["metadata"]["labels"], spec=template["spec"])
    cluster.create(pod, space="kube-system", flags=strictly)
    return job


class TestWithoutKubeflow:
    """These come first, before the definition is installed."""

    def test_the_server_accepts_an_indexed_job_with_every_key(self, cluster, braise):
        assert_server_accepts(cluster, braise, "Job", "cluster.kind=Job")

    def test_a_namespace_that_does_not_exist_is_named(self, braise, space):
        assert braise.json("list-jobs", "-n", space) == {"jobs": []}
        assert "the namespace typo does not exist" in braise.refuses("list-jobs", "-n", "typo")

    @pytest.mark.parametrize("offered", ["aws.amazon.com/neuron", "aws.amazon.com/neurondevice"])
    def test_trainium_pods_ask_by_the_name_that_the_nodes_offer(self, cluster, braise, space, offered):
        (braise.folder / "train.py").touch()
        cluster.create(resource("Node", "trn", status={"allocatable": {offered: "16"}}), space=space)
        try:
            script = ["training_cfg.entry_script=train.py", "training_cfg.run.name=script"]
            braise("run", *script, *run_words(braise, space, "instance_type=trn1.32xlarge")[2:])
        finally:
            cluster.kubectl("delete", "node", "trn")
        (job,) = cluster.get("jobs", "-n", space)
        assert container_of(job)["resources"]["limits"] == {offered: "16"}

    def test_efa_that_the_pods_will_not_ask_for_is_pointed_out(self, cluster, braise, space):
        words = run_words(braise, space, "trainer.num_nodes=2", "trainer.devices=8")
        cluster.create(
            resource("Node", "p5", status={"allocatable": {"vpc.amazonaws.com/efa": "32"}}), space=space
        )
        try:
            assert "the nodes have EFA" in braise(*words).stderr
            assert "EFA" not in braise(*words, "run.name=named", "instance_type=p5.48xlarge").stderr
        finally:
            cluster.kubectl("delete", "node", "p5")

    def test_a_train_job_needs_its_operator(self, braise, space):
        assert "has no TrainJob" in braise.refuses(*run_words(braise, space, "cluster.kind=TrainJob"))

    def test_a_job_from_submission_to_cancel(self, cluster, braise, space):
        braise(
            *run_words(braise, space, "trainer.num_nodes=2", "model.optim.lr=0.25", "env_vars.MY_TOKEN=abc")
        )
        wait_for(lambda: len(cluster.get("pods", "-n", space)) == 2, "the pods")
        assert braise.json("status")["state"] == "pending"
        listed = braise.json("list-pods", "--job-name", "tiny", "-n", space)["pods"]
        assert [(pod["PodName"][:7], pod["Status"]) for pod in listed] == [
            ("tiny-0-", "Pending"),
            ("tiny-1-", "Pending"),
        ]

        assert "has a job named tiny already" in braise.refuses(
            *run_words(braise, space, "model.optim.lr=0.5")
        )
        (files,) = cluster.get("configmaps", "-n", space)
        assert files["immutable"]
        assert (
            json.loads(files["data"]["submission.json"])["configuration"]["recipes"]["model"]["optim"]["lr"]
            == 0.25
        )

        braise("patch-job", "suspend", "--job-name", "tiny", "-n", space)
        wait_for(lambda: braise.json("status")["state"] == "suspended", "the suspension")
        braise("cancel", "tiny")
        assert braise.json("status")["state"] == "cancelled"
        wait_for(
            lambda: not cluster.get("jobs,pods,configmaps,secrets,services", "-n", space), "the clean-up"
        )

    def test_bad_input_fails_the_job_at_once_and_the_name_is_free_again(self, cluster, braise, space):
        words = run_words(braise, space, "cluster.restartPolicy=OnFailure")
        braise(*words)
        (pod,) = wait_for(lambda: cluster.get("pods", "-n", space), "the pod")
        end_pod(cluster, pod, 2, "Reading\nerror: a.jsonl:7 is cut short\n")
        wait_for(lambda: braise.json("status")["state"] == "failed", "the failure")
        status = braise.json("status")
        assert status["exit_status"] == 2 and "a.jsonl:7 is cut short" in status["detail"]
        assert len(cluster.get("pods", "-n", space)) == 1

        braise(*words)
        assert [job["state"] for job in braise.json("jobs")] == ["pending", "failed"]

    def test_what_needs_kubeflow_is_refused(self, braise, space):
        assert "has no PyTorchJob" in braise.refuses(*run_words(braise, space, "cluster.auto_resume=true"))

    def test_doctor(self, braise, space):
        words = ["doctor", "cluster=k8s", f"cluster.namespace={space}"]
        report = braise(*words).stdout
        assert "jobs run as Indexed Jobs" in report and "0 of 0 nodes offer nvidia.com/gpu" in report
        claim = "cluster.persistent_volume_claims=[{claimName:fsx,mountPath:/data}]"
        assert "the claim fsx does not exist" in braise(*words, claim, status=1).stdout
        assert "may not create jobs.batch" in braise(*words, "cluster.context=scientist", status=1).stdout

    def test_failed_submissions_give_the_servers_words_and_leave_nothing(self, cluster, braise, space):
        assert 'namespaces "absent" not found' in braise(*run_words(braise, "absent"), status=1).stderr
        unknown = run_words(braise, space, "cluster.priority_class_name=top")
        assert "no PriorityClass with name top" in braise(*unknown, status=1).stderr

        grant(cluster, space, "jobs,configmaps,pods")
        limited = run_words(braise, space, "cluster.context=scientist", "env_vars.MY_TOKEN=abc")
        message = braise(*limited, status=1).stderr
        assert 'cannot create resource "secrets"' in message and "withdrawn" in message
        assert cluster.get("jobs", "-n", space) == []

        configure(braise, cluster, "set-cluster", "test", "--server=https://127.0.0.1:1")
        assert "127.0.0.1:1 was refused" in braise(*run_words(braise, space), status=1).stderr
        assert braise.json("jobs") == []


@pytest.fixture(scope="module")
def kubeflow(cluster, test_data):
    cluster.install_kubeflow(test_data)
    cluster.define(
        kueue_definition("WorkloadPriorityClass", "workloadpriorityclasses", "Cluster"),
        kueue_definition("ClusterQueue", "clusterqueues", "Cluster"),
        kueue_definition("Workload", "workloads", "Namespaced"),
    )


def conditions(*types):
    return [{"type": name, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"} for name in types]


class TestWithTrainer:
    """Kubeflow Trainer's kinds are there, but not its operator."""

    @pytest.fixture(scope="class", autouse=True)
    def trainer(self, cluster, tmp_path_factory):
        cluster.install_trainer(tmp_path_factory.mktemp("packages"))
        yield
        cluster.remove_trainer()

    def test_the_server_accepts_every_key(self, cluster, braise):
        site = write_config(braise.folder / "site.yaml", {"k8s": {"cluster": EVERY_KEY}})
        words = run_words(
            braise,
            "kube-system",
            "trainer.num_nodes=2",
            "trainer.devices=8",
            "cluster.kind=TrainJob",
            "env_vars.MY_TOKEN=abc",
        )
        objects = read_manifests(braise.json(*words, "--dry-run", env={"BRAISE_SITE": str(site)})["files"])
        strictly = {"space": "kube-system", "flags": ["--dry-run=server", "--validate=strict"]}
        cluster.create(*objects.values(), **strictly)
        assert objects["TrainJob"]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "queue"
        (nodes,) = objects["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
        cluster.create(resource("Job", "trial", "batch/v1", spec=nodes["template"]["spec"]), **strictly)
        variables = container_of({"kind": "Job", "spec": nodes["template"]["spec"]})["env"]
        variables.append(variables[0])
        with pytest.raises(AssertionError, match="Duplicate value"):
            cluster.create(objects["TrainingRuntime"], **strictly)
        nodes["template"]["spec"]["backofLimit"] = 1
        with pytest.raises(AssertionError, match="backofLimit"):
            cluster.create(objects["TrainingRuntime"], **strictly)

    def test_a_job_from_submission_to_cancel(self, cluster, braise, space):
        cluster.create(resource("Service", "tiny", spec={"ports": [{"port": 80}]}), space=space)
        braise(*run_words(braise, space, "trainer.num_nodes=2"))
        (job,), (runtime,) = (cluster.get(kind, "-n", space) for kind in ("trainjobs", "trainingruntimes"))
        assert braise.json("status")["detail"] == "it has no pods yet"

        made = cluster.act_as_trainer(space)
        wait_for(
            lambda: len(braise.json("list-pods", "--job-name", "tiny", "-n", space)["pods"]) == 2, "the pods"
        )
        hosts = [
            f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}"
            for pod in cluster.get("pods", "-n", space)
        ]
        assert plain_variables(made)["MASTER_ADDR"] == min(hosts)
        assert braise.json("status")["state"] == "pending"
        # Trainer 2.0 says nothing of running Jobs, and later ones count them.
        pod = f"pod/{cluster.get('pods', '-n', space)[0]['metadata']['name']}"
        cluster.set_status(space, pod, {"phase": "Running"})
        assert braise.json("status")["state"] == "running"
        cluster.set_status(space, pod, {"phase": "Pending"})
        counts = {"name": "node", "active": 1, "ready": 1, "failed": 0, "succeeded": 0, "suspended": 0}
        cluster.set_status(space, "trainjob/tiny", {"jobsStatus": [counts]})
        assert braise.json("status")["state"] == "running"

        braise("cancel", "tiny")
        assert cluster.get("trainjobs", "-n", space) == []
        assert [owner["uid"] for owner in runtime["metadata"]["ownerReferences"]] == [job["metadata"]["uid"]]

    def test_a_submission_waits_for_the_last_jobs_parts_and_for_the_webhook(self, cluster, braise, space):
        """The old job's ConfigMap goes at the second look, and the webhook misses the runtime once."""
        cluster.create(resource("ConfigMap", "tiny-runtime-snapshot"), space=space)
        kubectl, missed = (
            need("kubectl"),
            "specified trainingRuntime must be created before the TrainJob is created",
        )
        write_script(
            braise.folder / "slow" / "kubectl",
            f"""cd {braise.folder}
if [[ $* == *runtime-snapshot* ]] && ! mkdir looked; then
  {kubectl} delete configmap tiny-runtime-snapshot -n {space} >>events
fi
[[ $* == *create*--output=json* ]] || exec {kubectl} "$@"
input=$(cat)
if [[ $input == *runtimeRef* ]] && mkdir missed; then echo "{missed}" | tee -a events >&2; exit 1; fi
{kubectl} "$@" <<<"$input"
""",
        )
        braise(*run_words(braise, space), env={"PATH": f"{braise.folder}/slow:{braise.env['PATH']}"})
        deleted, refused = (braise.folder / "events").read_text().splitlines()
        assert "deleted" in deleted and refused == missed
        assert [len(cluster.get(kind, "-n", space)) for kind in ("trainjobs", "trainingruntimes")] == [1, 1]

    def test_a_name_that_jobset_would_refuse_makes_a_plain_job(self, cluster, braise, space):
        words = run_words(braise, space, f"run.name={'a' * 49}")
        assert "at most 48 characters" in braise.refuses(*words, "cluster.kind=TrainJob", "--dry-run")
        braise(*words)
        assert (len(cluster.get("jobs", "-n", space)), cluster.get("trainjobs", "-n", space)) == (1, [])


@pytest.mark.usefixtures("kubeflow")
class TestWithKubeflow:
    @pytest.mark.parametrize("override", ["cluster.restartPolicy=Never", "cluster.auto_resume=true"])
    def test_the_server_accepts_a_pytorch_job_with_every_key(self, cluster, braise, override):
        assert_kubeflow_would_admit(assert_server_accepts(cluster, braise, "PyTorchJob", override))

    def test_the_job_commands(self, cluster, braise, space):
        configure(braise, cluster, "set-context", "--current", f"--namespace={space}")
        arn = "arn:aws:sts::123456789012:assumed-role/Scientist/a@b"
        extra = {"as": "someone", "as-groups": ["system:masters"], "as-user-extra": {"arn": [arn]}}
        config = json.loads(cluster.kubectl("config", "view", "--raw", "-ojson", env=braise.env))
        config["users"][0]["user"].update(extra)
        write_config(braise.folder / "kubeconfig", config)
        recipe = ["--recipe", tiny_recipe(braise.folder), "--image", "img", "--node-count", 2]
        started = braise.json(
            "start-job", *recipe, "--job-name", "My_Run", "--priority", "system-node-critical"
        )
        assert (started["Console URL"], started["Name"], started["Namespace"]) == (None, "my-run", space)

        job = cluster.get("pytorchjob/my-run", "-n", space)
        assert job["metadata"]["labels"]["sagemaker.user/created-by"] == "AssumedRole-Scientist-a-b"
        cluster.act_as_kubeflow(job)
        time = "2026-01-01T00:00:00Z"
        cluster.set_status(
            space, "pytorchjob/my-run", {"startTime": time, "conditions": conditions("Created", "Running")}
        )
        row = {"Name": "my-run", "Namespace": space, "CreationTime": time, "State": "Running"}
        assert braise.json("list-jobs") == {"jobs": [{**row, "priority": "system-node-critical"}]}
        assert braise.json("list-jobs", "-l", "app=other") == {"jobs": []}
        table = braise("list-jobs", "-A", "-l", "app=my-run", "--output", "table").stdout
        assert table.splitlines()[1].split() == [*row.values(), "system-node-critical"]

        name = ["--job-name", "My_Run"]
        described = braise.json("get-job", *name)
        assert list(described) == ["Name", "Namespace", "Label", "CreationTimestamp", "Status", "ConsoleURL"]
        verbose = braise.json("get-job", *name, "--verbose")
        assert (verbose["Spec"], verbose["Metadata"]["UID"]) == (job["spec"], job["metadata"]["uid"])
        pods = braise.json("list-pods", *name)["pods"]
        assert [pod["PodName"] for pod in pods] == ["my-run-worker-0", "my-run-worker-1"]
        assert "is not a pod of the job" in braise.refuses("get-log", *name, "-p", "other")
        assert (
            "no pod of the job my-run is running"
            in braise("exec", *name, "--all-pods", "-", "ls", "-l", status=1).stderr
        )
        assert "either --pod" in braise.refuses("exec", *name, "-", "ls")

        braise("patch-job", "suspend", *name)
        assert cluster.get("pytorchjob/my-run", "-n", space)["spec"]["runPolicy"]["suspend"]
        cluster.set_status(space, "pytorchjob/my-run", {"conditions": conditions("Succeeded", "Running")})
        assert braise.json("status")["state"] == "completed"
        braise("cancel-job", *name)
        assert "no job named My_Run" in braise.refuses("get-job", *name)
        assert braise.json("status")["state"] == "completed"

    def test_a_namespace_that_sagemaker_manages(self, cluster, braise, space):
        ours, _ = cluster.new_namespace(MANAGED), cluster.new_namespace(MANAGED)
        assert "choose one with --namespace" in braise.refuses("list-jobs")
        grant(cluster, ours, "pytorchjobs,configmaps,pods,workloads")
        readable = "--resource=namespaces,workloadpriorityclasses"
        cluster.kubectl("create", "clusterrole", "look", "--verb=get,list", readable)
        cluster.kubectl("create", "clusterrolebinding", "look", "--clusterrole=look", "--user=scientist")
        cluster.create(resource("WorkloadPriorityClass", "urgent", KUEUE))
        configure(braise, cluster, "use-context", "scientist")

        start = ["start-job", "--recipe", tiny_recipe(braise.folder), "--image", "img"]
        assert "does not manage" in braise.refuses(*start, "-n", space, "--scheduler-type", "SageMaker")
        assert "priority idle is not one of" in braise.refuses(*start, "--priority", "idle")
        assert braise.json(*start, "--priority", "urgent")["Namespace"] == ours
        job = cluster.get("pytorchjob/tiny", "-n", ours)
        labels = job["metadata"]["labels"]
        assert labels["kueue.x-k8s.io/queue-name"] == "hyperpod-ns-q7-localqueue"
        assert labels["kueue.x-k8s.io/priority-class"] == "urgent"

        assert "has 0 workloads" in braise("patch-job", "suspend", "--job-name", "tiny", status=1).stderr
        owner = {"kueue.x-k8s.io/job-uid": job["metadata"]["uid"]}
        cluster.create(resource("Workload", "w", KUEUE, owner, spec={"active": True}), space=ours)
        for word, active in (("suspend", False), ("unsuspend", True)):
            braise("patch-job", word, "--job-name", "tiny", "-n", ours)
            assert cluster.get("workload/w", "-n", ours)["spec"]["active"] is active

    def test_task_governance_wants_the_queue_on_each_pod(self, cluster, braise):
        space = cluster.new_namespace(MANAGED)
        version, queue = "admissionregistration.k8s.io/v1", "kueue.x-k8s.io/queue-name"
        pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        policy = {
            "matchConstraints": {"resourceRules": [pods]},
            "validations": [{"expression": f"'{queue}' in object.metadata.labels"}],
        }
        binding = {
            "policyName": "queues",
            "validationActions": ["Deny"],
            "matchResources": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space}}},
        }
        cluster.create(
            resource("ValidatingAdmissionPolicy", "queues", version, spec=policy),
            resource("ValidatingAdmissionPolicyBinding", "queues", version, spec=binding),
        )
        bare = ["kubectl", "run", "bare", "--image=img", "--dry-run=server", "-n", space]
        wait_for(lambda: "denied request" in cluster.run(*bare, status=None).stderr, "the policy", pause=1)
        braise(*run_words(braise, space))
        cluster.act_as_kubeflow(cluster.get("pytorchjob/tiny", "-n", space))

    def test_a_job_that_an_old_operator_calls_restarting_for_ever_has_failed(self, cluster, braise, space):
        braise(*run_words(braise, space))
        cluster.act_as_kubeflow(cluster.get("pytorchjob/tiny", "-n", space))
        cluster.set_status(space, "pytorchjob/tiny", {"conditions": conditions("Created", "Restarting")})
        assert braise.json("status")["state"] == "pending"
        end_pod(cluster, cluster.get("pod/tiny-worker-0", "-n", space), 2, "error: no data")
        status = braise.json("status")
        assert (status["state"], status["exit_status"]) == ("failed", 2)
        braise(*run_words(braise, space))

    def test_values_arrive_whole_and_tokens_only_in_the_secret(self, cluster, braise, space):
        marker = "marker-51c0ffee9d"
        texts = [*awkward_strings(7, 40), "\x7f\x85\u2028"]
        variables = {f"A{index}": text for index, text in enumerate(texts)}
        secrets = {"HF_TOKEN": f"{marker} '$(x)\n", "BRAISE_GIT_TOKEN": f"{marker}-git"}
        config = {
            "training_cfg": {"entry_script": "train.py", "run": {"name": "custom", "nodes": 1}},
            "cluster": {
                "cluster_type": "k8s",
                "cluster_config": {"namespace": space, "annotations": variables},
            },
            "git": {
                "repo_url_or_path": "https://127.0.0.1:1/a.git",
                "commit": "abc",
                "token": "${oc.env:GIT}",
            },
            "env_vars": {**variables, "HF_TOKEN": "${oc.env:HUB}"},
            "container": "img",
        }
        (braise.folder / "job.yaml").write_text(
            json.dumps(config, ensure_ascii=False).translate(
                {0x7F: "\\u007f", 0x85: "\\u0085", 0x2028: "\\u2028"}
            )
        )
        calls = braise.folder / "calls"
        write_script(braise.folder / "spy" / "kubectl", f'echo "$*" >>{calls}; exec {need("kubectl")} "$@"')
        env = {"GIT": secrets["BRAISE_GIT_TOKEN"], "HUB": secrets["HF_TOKEN"]}
        env["PATH"] = f"{braise.folder}/spy:{braise.env['PATH']}"
        result = braise("start-job", "--config-file", "job.yaml", "--debug", env=env)

        job = cluster.get("pytorchjob/custom", "-n", space)
        assert variables.items() <= plain_variables(job).items()
        assert job["metadata"]["annotations"] == variables
        # The file on disk says the same to Kubernetes' own YAML reader.
        (manifest,) = braise.folder.rglob("kubernetes.yaml")
        reread = cluster.kubectl("create", "--dry-run=client", "-f", manifest, "-o", "jsonpath={.spec}")
        assert json.loads(reread)["pytorchReplicaSpecs"] == job["spec"]["pytorchReplicaSpecs"]

        (secret,) = cluster.get("secrets", "-n", space)
        assert secret["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
        for entry in container_of(job)["env"][-2:]:
            reference = entry["valueFrom"]["secretKeyRef"]
            template = f"go-template={{{{.data.{reference['key']} | base64decode}}}}"
            assert (
                cluster.kubectl("get", "secret", reference["name"], "-n", space, "-o", template)
                == secrets[entry["name"]]
            )
        assert "create --filename=-" in calls.read_text()
        assert marker not in result.stdout + result.stderr + json.dumps(
            cluster.get("pytorchjobs,configmaps", "-n", space)
        )
        assert files_holding(marker, braise.folder) == []

    def test_get_clusters_and_connect_cluster(self, cluster, braise):
        """The real AWS client asks moto. Only the address of the EKS cluster is turned to our own server."""
        space = cluster.new_namespace({**MANAGED, "sagemaker.amazonaws.com/quota-allocation-id": "q8"})
        add_hyperpod_nodes(cluster, space)
        aws = f"""{need("aws")} "$@" || exit
[[ $1 == eks ]] || exit 0
file=$KUBECONFIG; for word; do [[ $word != --kubeconfig=* ]] || file=${{word#*=}}; done
name=$(kubectl --kubeconfig=$file config current-context)
kubectl --kubeconfig=$file config set-cluster ours --server=https://127.0.0.1:6443 --insecure-skip-tls-verify
kubectl --kubeconfig=$file config set-credentials admin --token=admin
kubectl --kubeconfig=$file config set-context $name --cluster=ours --user=admin"""
        write_script(braise.folder / "wrapped" / "aws", aws)
        braise.env.update(
            PATH=f"{braise.folder}/wrapped:{braise.env['PATH']}",
            AWS_ENDPOINT_URL="http://127.0.0.1:5000",
            AWS_ACCESS_KEY_ID="testing",
            AWS_SECRET_ACCESS_KEY="testing",
            AWS_DEFAULT_REGION="us-west-2",
            AWS_CONFIG_FILE="/dev/null",
            AWS_SHARED_CREDENTIALS_FILE="/dev/null",
            AWS_EC2_METADATA_DISABLED="true",
        )
        with start_moto(cluster, braise.env):
            before = (braise.folder / "kubeconfig").read_text()
            gpu = {"Cluster": "pod", "InstanceType": "ml.p5.48xlarge", "TotalNodes": 3}
            gpu |= {"AcceleratorDevicesAvailable": 13, "NodeHealthStatus=Schedulable": 2}
            quota = {"AvailableAcceleratorDevices": 5, "TotalAcceleratorDevices": 8}
            cpu_row, gpu_row = braise.json("get-clusters", "-n", space)
            assert gpu_row == {**gpu, "DeepHealthCheckStatus=Passed": 1, "Namespaces": {space: quota}}
            assert cpu_row["AcceleratorDevicesAvailable"] == cpu_row["DeepHealthCheckStatus=Passed"] == "N/A"
            assert (braise.folder / "kubeconfig").read_text() == before

            assert "is not run by EKS" in braise.refuses("connect-cluster", "--cluster-name", "slurm")
            braise("connect-cluster", "--cluster-name", "pod", "-n", space)
        started = braise.json("start-job", "--recipe", tiny_recipe(braise.folder), "--image", "img")
        url = (
            "https://us-west-2.console.aws.amazon.com/sagemaker/home?region=us-west-2#/cluster-management/pod"
        )
        assert (started["Console URL"], started["Namespace"]) == (url, space)
