"""Bayesian deep learning with Langevin dynamics.

The samplers are in `ngld_nb.optim`, the metrics in `ngld_nb.metrics` and the reproduction of
Robbani et al. (2023) in `ngld_nb.studies.eksgld`.
"""

__version__ = "0.1.0"
