# Fine-tune every weight of a Hugging Face model on your chats, pairs or text
# It takes three epochs. The row length, packing, batch and warm-up follow from the data, and the rate from the model.
trainer:
  val_check_interval: 1.0
  log_every_n_steps: 5

model:
  hf_model_name_or_path: ???
  do_finetune: true
  train_batch_size: 1
  max_global_batch_size: 8
  optim:
    weight_decay: 0.0
    betas: [0.9, 0.999]
    sched:
      min_lr: 0.0
  data:
    train_dir: null
    held_out_share: 0.05
