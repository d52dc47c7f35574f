# Arguments of lightning.Trainer. Add others with a plus: +trainer.gradient_clip_val=10
accelerator: auto # CUDA if there is one, else the CPU
devices: 1
precision: 32-true # bf16-mixed is faster on hardware with bfloat16
max_epochs: null # null: the model's own limit
max_time: null # "DD:HH:MM:SS"
enable_progress_bar: true
