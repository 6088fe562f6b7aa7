# Teach a model a larger one's whole distribution over the next token, on your chats, pairs or text
# It trains every weight; add model.peft.peft_type=lora for an adapter.
defaults:
  - fine-tuning/sft
  - _self_

model:
  objective:
    name: distill
    teacher: null
