description: An example training script on a multimodal model. It takes `input=images`
script: >
  scripts/train_pictures.py --model {model} --output_dir {scratch} --bf16 {bf16} --fp16 {fp16} --learning_rate 1e-3
  --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --weight_decay 0.1
