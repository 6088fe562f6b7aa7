// Putting a rendered job on the cluster.
#pragma once

#include "cluster/kubernetes/kubectl.h"
#include "cluster/kubernetes/kubernetes.h"

namespace braise {

// Creates objects.job, with its runtime if it is a TrainJob. A failure leaves neither behind.
TrainingResource create_job(const Kubectl& kubectl, const KubernetesObjects& objects);

}  // namespace braise
