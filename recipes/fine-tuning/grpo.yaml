# Reinforce those of a model's own answers that a reward scores above the others
# It trains every weight; add model.peft.peft_type=lora for an adapter.
defaults:
  - fine-tuning/sft
  - _self_

trainer:
  val_check_interval: 0.5

model:
  max_global_batch_size: 32
  objective:
    name: grpo
    reward: null
