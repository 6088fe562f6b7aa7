# Pre-train Mixtral 8x7B at 8,192 tokens, on 32 p5.48xlarge nodes
defaults: [parts/model/mixtral-8x7b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 32}
model:
  max_context_width: 8192
  train_batch_size: 4
  max_global_batch_size: 1024
  sharding_strategy: full_shard
  shard_degree: 128
