# Train from a random start, with the shape and tokenizer of a named model or with your own dimensions
trainer:
  max_steps: 1000
  val_check_interval: 200
  limit_val_batches: 50

model:
  hf_model_name_or_path: null
  do_finetune: false
  max_context_width: 2048
  train_batch_size: 2
  global_batch_size: 32
  optim:
    lr: 6e-4
    weight_decay: 0.1
    betas: [0.9, 0.95]
  data:
    train_dir: null
