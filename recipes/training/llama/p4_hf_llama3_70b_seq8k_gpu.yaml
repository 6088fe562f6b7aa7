# Pre-train Llama 3.1 70B at 8,192 tokens, on 32 p4d.24xlarge nodes
defaults: [parts/model/llama-3.1-70b, parts/method/pretrain, parts/hardware/p4d.24xlarge]
trainer: {num_nodes: 32}
model:
  max_context_width: 8192
  train_batch_size: 1
  max_global_batch_size: 256
  shard_degree: 256
  offload_activations: true
  optim: {lr: 2e-5, betas: [0.9, 0.98], sched: {min_lr: 2e-6}}
