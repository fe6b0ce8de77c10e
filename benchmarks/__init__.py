"""Measurements. Run each as a module from the repository's root; `docs/results.md` has the results."""
