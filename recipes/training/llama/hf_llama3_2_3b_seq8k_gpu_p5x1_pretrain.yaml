# Pre-train Llama 3.2 3B at 8,192 tokens, on 1 p5.48xlarge node
defaults: [parts/model/llama-3.2-3b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 1}
model:
  max_context_width: 8192
  train_batch_size: 1
  max_global_batch_size: 8
  shard_degree: 8
  fp8: true
