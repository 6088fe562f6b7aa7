# Pre-train Falcon 7B at 2,048 tokens, on 2 p5.48xlarge nodes
defaults: [parts/model/falcon-7b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 2}
model:
  max_context_width: 2048
  train_batch_size: 1
  max_global_batch_size: 16
  shard_degree: 16
  optim: {lr: 2e-4, betas: [0.9, 0.98], sched: {warmup_steps: null, min_lr: 2e-5}}
