# Fine-tune all of Llama 3.1 70B at 16,384 tokens, on 16 p5.48xlarge nodes
defaults: [parts/model/llama-3.1-70b, parts/method/sft, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 16}
model:
  max_context_width: 16384
  train_batch_size: 1
  max_global_batch_size: 64
  tensor_model_parallel_degree: 2
  shard_degree: 64
  fp8: true
