"""Measurements. Run each as a module from the repository's root; `docs/performance.md` has the results."""
