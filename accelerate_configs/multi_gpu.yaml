# Eight GPUs on one machine. For another number, pass --num_processes to accelerate launch.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_processes: 8
num_machines: 1
mixed_precision: 'no'
