"""Launch files for `accelerate launch --config_file`. Once installed, they lie in `accelerate_configs.__path__[0]`."""
