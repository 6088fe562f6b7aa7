# What all methods share: validation, if there is data for it
run:
  time_limit: 6-00:00:00
trainer:
  log_every_n_steps: 1
  val_check_interval: 200
  limit_val_batches: 50
model:
  optim:
    name: adamw
    weight_decay: 0.01
    sched: {name: CosineAnnealing, warmup_steps: 0}
