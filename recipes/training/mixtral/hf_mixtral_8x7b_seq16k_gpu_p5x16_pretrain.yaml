# Pre-train Mixtral 8x7B at 16,384 tokens, on 16 p5.48xlarge nodes
defaults: [parts/model/mixtral-8x7b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 16}
model:
  max_context_width: 16384
  train_batch_size: 2
  max_global_batch_size: 256
  sharding_strategy: full_shard
  shard_degree: 128
