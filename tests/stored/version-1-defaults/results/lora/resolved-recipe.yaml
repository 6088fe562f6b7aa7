cluster_type: local
debug: false
instance_type: p5.48xlarge
base_results_dir: ./results
container: null
git:
  repo_url_or_path: null
  branch: null
  commit: null
  entry_script: null
  token: null
env_vars:
  NCCL_DEBUG: WARN
training_config: fine-tuning/lora
cluster: {}
recipes:
  trainer:
    max_steps: -1
    val_check_interval: 1.0
    log_every_n_steps: 5
  model:
    hf_model_name_or_path: base
    do_finetune: true
    max_context_width: 1024
    train_batch_size: 2
    activation_checkpointing: selective
    optim:
      lr: 0.0004
      weight_decay: 0.0
      betas:
        - 0.9
        - 0.999
      sched:
        warmup_steps: 3
        min_lr: 0.0
    data:
      train_dir: data
      held_out_share: 0.05
      tokenizer_name: bytes
    peft:
      peft_type: lora
      dropout: 0.0
