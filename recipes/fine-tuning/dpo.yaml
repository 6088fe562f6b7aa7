# Teach a model to prefer the chosen answer of each pair to the rejected one
# It trains every weight; add model.peft.peft_type=lora for an adapter.
defaults:
  - fine-tuning/sft
  - _self_

model:
  max_global_batch_size: 32
  objective:
    name: dpo
