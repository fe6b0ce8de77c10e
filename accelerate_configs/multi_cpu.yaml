# Two CPU processes, joined by gloo. Accelerate's MULTI_CPU needs MPI, so this uses its torchrun launcher, which it
# calls MULTI_GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: true
num_processes: 2
num_machines: 1
mixed_precision: 'no'
