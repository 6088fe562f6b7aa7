# Fine-tune all of Llama 3.1 70B at 8,192 tokens, on 10 p5.48xlarge nodes
defaults: [parts/model/llama-3.1-70b, parts/method/sft, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 10}
model:
  max_context_width: 8192
  train_batch_size: 1
  max_global_batch_size: 40
  tensor_model_parallel_degree: 2
  shard_degree: 40
  fp8: true
