# Fine-tune every weight of a Hugging Face model on your chats, pairs or text
trainer:
  max_steps: -1  # Three epochs, unless max_epochs or max_steps is given.
  val_check_interval: 1.0
  log_every_n_steps: 5

model:
  hf_model_name_or_path: ???
  do_finetune: true
  max_context_width: 1024
  train_batch_size: 2
  optim:
    lr: 2e-5
    weight_decay: 0.0
    betas: [0.9, 0.999]
    sched:
      warmup_steps: 3
      min_lr: 0.0
  data:
    train_dir: null
    held_out_share: 0.05
