braise_library(launch PCH core
  SOURCES
    backend.cpp client.cpp job_records.cpp node_scripts.cpp shared_folder.cpp submission.cpp submit.cpp
    foreground.cpp mpi.cpp
    kubectl.cpp kubernetes.cpp kubernetes_checks.cpp kubernetes_manifests.cpp kubernetes_pod.cpp
    kubernetes_settings.cpp
    sagemaker.cpp sagemaker_container.cpp sagemaker_request.cpp
    slurm.cpp slurm_scripts.cpp slurm_settings.cpp

  USES braise_agent braise_recipe braise_text)
