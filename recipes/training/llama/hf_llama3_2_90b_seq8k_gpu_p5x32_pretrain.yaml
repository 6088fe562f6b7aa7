# Pre-train Llama 3.2 90B Vision at 8,192 tokens, on 32 p5.48xlarge nodes
defaults: [parts/model/llama-3.2-90b-vision, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 32}
model:
  max_context_width: 8192
  train_batch_size: 1
  max_global_batch_size: 256
  shard_degree: 256
  optim: {lr: 2e-4, betas: [0.9, 0.98], sched: {warmup_steps: null, min_lr: 2e-5}}
