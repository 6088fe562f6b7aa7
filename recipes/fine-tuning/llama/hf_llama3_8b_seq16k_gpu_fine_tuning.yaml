# Fine-tune all of Llama 3.1 8B at 16,384 tokens, on 1 p5.48xlarge node
defaults: [parts/model/llama-3.1-8b, parts/method/sft, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 1}
model:
  max_context_width: 16384
  train_batch_size: 1
  max_global_batch_size: 8
  shard_degree: 8
  fp8: true
