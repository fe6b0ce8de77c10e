"""A training run. Scripts use `Run`, which hands each job to one module here."""

from common.run.loop import Run
