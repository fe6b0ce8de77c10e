# Two machines of eight GPUs. Launch on each with its own --machine_rank, and --main_process_ip of the first.
# num_processes counts the processes on all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'
