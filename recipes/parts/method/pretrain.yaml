# Every weight, from a random start, as a short trial
defaults: [parts/run]
trainer: {max_steps: 50}
model:
  do_finetune: false
  optim: {lr: 1e-4, betas: [0.9, 0.95], sched: {min_lr: 1e-6}}
