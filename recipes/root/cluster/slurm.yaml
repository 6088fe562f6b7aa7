# A Slurm cluster. The keys and their defaults are those of HyperPod recipes.
exclusive: true
mem: 0
job_name_prefix: null  # On AWS "sagemaker-", as upstream.
slurm_create_submission_file_only: false
stderr_to_stdout: true
srun_args: null
slurm_docker_cfg:
  docker_args: null
  post_launch_commands: null
container_mounts: [null]  # Each is `path` or `host:container`. The empty slot lets an override set item 0.
