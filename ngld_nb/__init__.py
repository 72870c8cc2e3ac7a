"""Bayesian deep learning with Langevin dynamics.

Samplers for any model are in `ngld_nb.optim`, those for many small regression networks at once in
`ngld_nb.chains`, the metrics in `ngld_nb.metrics`, and two reproductions in `ngld_nb.studies`.
"""

__version__ = "0.1.0"
