"""A package, so that `tests.warm` is not hidden by the `tests` that torch-fidelity installs."""
