# Two CPU processes, joined by gloo. Accelerate's MULTI_CPU needs MPI, so this uses its torchrun launcher, which it
# calls MULTI_GPU. On a machine that has a GPU, also set ACCELERATE_USE_CPU=true.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
mixed_precision: 'no'
