"""Prints definitions of Kubeflow Trainer's kinds, made from the models of its own package.

No package carries the definitions themselves. The models give every field, type and required field. The keys
that must be unique within Kubernetes's own lists come from the API server's OpenAPI document, on standard
input. LIMITS and DNS_LABEL are what else the definitions ask of the fields that Braise sets.
"""

import json
import sys

from kubeflow_trainer_api import models

OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
TEXT = {"type": "string"}
TEXTS = {"type": "object", "additionalProperties": TEXT}
INNER_METADATA = {"type": "object", "properties": {"labels": TEXTS, "annotations": TEXTS}}
BUILT_IN = {
    name.replace(".", "").lower(): schema
    for name, schema in json.load(sys.stdin)["components"]["schemas"].items()
}
NUMBER = r"(\+|-)?([0-9]+(\.[0-9]*)?|\.[0-9]+)"
QUANTITY = {"x-kubernetes-int-or-string": True, "pattern": f"^{NUMBER}([KMGTPE]i|[numkMGTPE]|[eE]{NUMBER})?$"}
POLICIES = ", ".join(f"has(self.{name})" for name in ("torch", "mpi", "jax", "xgboost", "flux"))


def rule(text):
    return {"x-kubernetes-validations": [{"rule": text}]}


LIMITS = {
    ("", "spec"): {"minProperties": 1},
    ("TrainerV1alpha1TrainJobSpec", "runtimeRef"): rule("self == oldSelf"),
    ("TrainerV1alpha1RuntimeRef", "name"): {"minLength": 1, "maxLength": 253},
    ("TrainerV1alpha1RuntimeRef", "apiGroup"): {"maxLength": 253},
    ("TrainerV1alpha1RuntimeRef", "kind"): {"maxLength": 253},
    ("TrainerV1alpha1TrainingRuntimeSpec", "mlPolicy"): rule(f"[{POLICIES}].filter(x, x).size() <= 1"),
    ("TrainerV1alpha1MLPolicy", "numNodes"): {"minimum": 1},
    ("JobsetV1alpha2ReplicatedJob", "name"): {"maxLength": 20},
    ("TrainerV1alpha1TrainingRuntimeSpec", "template"): {"minProperties": 1},
    ("JobsetV1alpha2JobSetSpec", "replicatedJobs"): {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["name"],
    },
}
DNS_LABEL = "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')"


def limits(model, field):
    own = BUILT_IN.get(model.lower(), {}).get("properties", {}).get(field, {})
    kept = {key: value for key, value in own.items() if key.startswith(("x-kubernetes-list-", "format"))}
    # A list's key must be required or have a default.
    if isinstance(own.get("default"), str):
        kept["default"] = own["default"]
    return kept | LIMITS.get((model, field), {})


def structural(schema, named, model=""):
    if "anyOf" in schema:
        return structural(schema["anyOf"][0], named)
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name.endswith("Quantity"):
            return QUANTITY
        if name.endswith("IntOrString"):
            return {"x-kubernetes-int-or-string": True}
        return INNER_METADATA if name.endswith("ObjectMeta") else structural(named[name], named, name)
    result = {key: schema[key] for key in ("type", "required") if key in schema}
    for key in ("items", "additionalProperties"):
        if key in schema:
            if not isinstance(schema[key], dict):
                return OPEN
            result[key] = structural(schema[key], named)
    if "properties" in schema:
        result["properties"] = {
            key: structural(each, named) | limits(model, key) for key, each in schema["properties"].items()
        }
    return result


for kind in ("TrainingRuntime", "TrainJob"):
    whole = getattr(models, f"TrainerV1alpha1{kind}").model_json_schema()
    schema = structural(whole, whole["$defs"])
    schema["properties"]["metadata"] = {"type": "object"}
    if kind == "TrainJob":
        schema |= rule(DNS_LABEL)
    version = {"name": "v1alpha1", "served": True, "storage": True, "subresources": {"status": {}}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.trainer.kubeflow.org"},
        "spec": {
            "group": "trainer.kubeflow.org",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }
    print(json.dumps(definition))
