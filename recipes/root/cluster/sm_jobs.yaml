# SageMaker training jobs. The keys are those of HyperPod recipes.
sm_jobs_config:
  output_path: null
  tensorboard_config: {output_path: null, container_logs_path: null}
  wait: true
  inputs:  # One of the two kinds.
    s3: {train: null, val: null}
    file_system: {id: null, type: null, directory_path: null}
  additional_estimator_kwargs:
    max_run: null  # run.time_limit, or else a day.
    enable_remote_debug: false
  recipe_overrides: null
