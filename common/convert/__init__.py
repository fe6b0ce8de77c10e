"""Other projects' checkpoints as ours, and ours as diffusers'. Only this package names the scripts, as data."""
