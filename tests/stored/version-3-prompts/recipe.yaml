run: {name: grpo}
trainer: {accelerator: cpu, precision: 32, max_steps: 3}
exp_manager: {create_tensorboard_logger: false, export_full_model: {save_last: false}}
model:
  num_hidden_layers: 1
  hidden_size: 8
  num_attention_heads: 2
  intermediate_size: 8
  max_context_width: 64
  global_batch_size: 2
  lr_decay_iters: 6
  data: {train_dir: prompts.jsonl}
  objective: {name: grpo, reward: contains, samples: 6, max_new_tokens: 40, updates: 2, beta: 0.1}
  optim:
    lr: 1e-2
    eps: 1e-5
    sched: {warmup_steps: 1, min_lr: 1e-3}
