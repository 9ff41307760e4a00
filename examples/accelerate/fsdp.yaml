# accelerate launch --config_file examples/accelerate/fsdp.yaml --num_processes 4 --no_python qavit train ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  # The language model's layers: T5Block, OPTDecoderLayer or Qwen2_5_VLDecoderLayer for other hosts.
  # A tower whose layers are listed too is sharded, and runs its trunk for every question.
  fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
