# accelerate launch --config_file examples/accelerate/zero2.yaml --num_processes 4 --no_python qavit train --bf16 ...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
