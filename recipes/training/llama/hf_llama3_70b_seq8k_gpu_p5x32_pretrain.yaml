# Pre-train Llama 3.1 70B at 8,192 tokens, on 32 p5.48xlarge nodes
defaults: [parts/model/llama-3.1-70b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 32}
model:
  max_context_width: 8192
  train_batch_size: 2
  max_global_batch_size: 512
  shard_degree: 256
  fp8: true
