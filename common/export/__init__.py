"""A model as graphs that run with none of our code: as files of their own, or inside a diffusers pipeline."""
