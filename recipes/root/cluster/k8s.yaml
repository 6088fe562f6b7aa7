# A Kubernetes cluster. The keys and their defaults are those of HyperPod recipes.
pullPolicy: Always
restartPolicy: Never
namespace: default
custom_labels: null
annotations: null
service_account_name: null
priority_class_name: null
volumes: null                     # [{volumeName, hostPath, mountPath}]
persistent_volume_claims: [null]  # [{claimName, mountPath}]. The empty slot lets an override set item 0.
label_selector: null              # {required: {label: [value]}, preferred: {label: [value]}, weights: [n]}
