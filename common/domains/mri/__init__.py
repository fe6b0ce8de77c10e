"""MRI slices in k-space. `docs/mri.md` describes how they are read."""
