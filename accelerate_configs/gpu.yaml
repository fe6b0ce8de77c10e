# One GPU, CUDA or Apple's, or one TPU chip through TorchTPU. 'no' leaves the precision to --mixed_precision auto.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
gpu_ids: all
num_processes: 1
num_machines: 1
mixed_precision: 'no'
