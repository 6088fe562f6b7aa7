# Fine-tune all of Llama 3.1 8B at 8,192 tokens, on 4 p4d.24xlarge nodes
defaults: [parts/model/llama-3.1-8b, parts/method/sft, parts/hardware/p4d.24xlarge]
trainer: {num_nodes: 4}
model:
  max_context_width: 8192
  train_batch_size: 1
  max_global_batch_size: 32
  shard_degree: 32
