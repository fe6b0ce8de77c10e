# Eight GPUs that share out the weights, gradients, optimizer state and EMA. For another number, pass --num_processes to
# accelerate launch. The scripts call torch's FSDP2 themselves, and read no other fsdp_ setting.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_processes: 8
num_machines: 1
mixed_precision: 'no'
