# Every TPU core of this host. Keep 'no': Accelerate's bf16 would store the weights in bf16, and the scripts autocast.
compute_environment: LOCAL_MACHINE
distributed_type: XLA
main_training_function: main
num_processes: 8
num_machines: 1
downcast_bf16: 'no'
mixed_precision: 'no'
