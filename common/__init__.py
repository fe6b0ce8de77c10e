"""Plumbing shared by the training scripts. `docs/api.md` lists the names that are public."""
