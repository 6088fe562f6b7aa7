"""The catalog's recipes, and dry runs of them on this machine and for each kind of cluster."""

import json
from pathlib import Path

from support.programs import ROOT

CATALOG = sorted(
    str(path.relative_to(ROOT / "recipes").with_suffix(""))
    for kind in ("training", "fine-tuning")
    for path in (ROOT / "recipes" / kind).glob("*/*.yaml")
)
OFFLINE = {"HF_HUB_OFFLINE": "1"}
ECR_IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/braise:1"
# What each kind of cluster needs besides a recipe and an image.
CLUSTERS = {
    "slurm": ["cluster=slurm"],
    "k8s": ["cluster=k8s", "cluster.persistent_volume_claims=[{claimName:fsx,mountPath:/fsx}]"],
    "sm_jobs": ["cluster=sm_jobs", "cluster.sm_jobs_config.output_path=s3://bucket/jobs"],
}


def launch_files(braise, *words):
    """By name."""
    return {
        Path(file).name: braise.folder / file for file in braise.json("run", *words, "--dry-run")["files"]
    }


def needed_keys(report):
    """What a dry run's report says that a submission still needs."""
    return [need["key"] for need in report["needs"]]


def planned_job(braise, *words):
    return json.loads(launch_files(braise, *words)["job.json"].read_text())
