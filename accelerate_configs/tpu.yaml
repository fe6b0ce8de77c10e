# Every TPU core of this host. 'no' leaves the precision to --mixed_precision auto, which is bf16.
compute_environment: LOCAL_MACHINE
distributed_type: XLA
main_training_function: main
num_processes: 8
num_machines: 1
downcast_bf16: 'no'
mixed_precision: 'no'
