# Train a small model on Braise's own docs and source, on a CPU and with no network
run:
  sample_prompt: "The recipe "

trainer:
  accelerator: cpu
  max_steps: 500
  log_every_n_steps: 50

exp_manager:
  # The text changes with the source, so each launch starts afresh.
  resume_if_exists: false
  checkpoint_callback_params:
    save_top_k: 0

model:
  num_hidden_layers: 3
  hidden_size: 128
  num_attention_heads: 4
  intermediate_size: 384
  max_context_width: 128
  train_batch_size: 8
  max_global_batch_size: 8
  val_batch_size: 8
  optim:
    lr: 3e-3
    betas: [0.9, 0.95]
    sched:
      warmup_steps: 30
  data:
    tokenizer_name: bytes
    train_dir:
      - ${braise:root}/docs/**/*.md
      - ${braise:root}/src/**/*.h
      - ${braise:root}/src/**/*.cpp
