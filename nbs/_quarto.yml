project:
  type: website
  output-dir: _docs
  render: ["**/*.ipynb", "**/*.md", "!notebooks/"]  # those are the copies for Colab
  resources: [katex/, notebooks/]

format:
  html:
    theme: default  # the others fetch their fonts from another host
    css: styles.css
    toc: true
    code-overflow: scroll
    grid: {sidebar-width: 250px, body-width: 960px, margin-width: 170px}
    html-math-method: {method: katex, url: /katex/}

website:
  title: ngld_nb
  page-navigation: true
  sidebar:
    search: true
    collapse-level: 1
    contents:  # the reading order
      - {text: Home, href: index.ipynb}
      - section: Tutorials
        contents:
          - tutorials/classifier.ipynb
          - tutorials/regression.ipynb
          - tutorials/trained.ipynb
          - tutorials/comparing.ipynb
          - tutorials/graph.ipynb
      - section: Guides
        contents:
          - guides/choosing.ipynb
          - guides/variants.ipynb
          - guides/scale.ipynb
          - guides/speed.ipynb
          - guides/results.ipynb
      - section: 1. Langevin dynamics
        contents: [langevin/sde.ipynb, langevin/rules.ipynb, langevin/schedules.ipynb]
      - section: 2. Preconditioners
        contents:
          - preconditioners/rmsprop.ipynb
          - preconditioners/kfac.ipynb
          - preconditioners/ekfac.ipynb
          - preconditioners/layers.ipynb
          - preconditioners/recorder.ipynb
      - section: 3. Samplers
        contents:
          - optim/index.ipynb
          - optim/sampler.ipynb
          - optim/diagonal.ipynb
          - optim/momentum.ipynb
          - optim/kronecker.ipynb
          - optim/exactness.ipynb
          - optim/cyclical.ipynb
          - optim/asgld.ipynb
          - section: Workings
            contents:
              - optim/replicas.ipynb
      - section: 4. Metrics
        contents:
          - metrics/index.ipynb
          - metrics/classification.ipynb
          - metrics/calibration.ipynb
          - plots.ipynb
          - metrics/ood.ipynb
          - metrics/selective.ipynb
          - metrics/intervals.ipynb
          - metrics/convergence.ipynb
          - metrics/discrepancy.ipynb
          - metrics/stein.ipynb
          - metrics/inputs.ipynb
      - section: 5. Targets
        contents:
          - target/index.ipynb
          - auto: target/likelihoods  # the whole folder, so that a new one needs no line here
          - target/priors.ipynb
          - target/data.ipynb
          - target/energy.ipynb
          - target/curvature.ipynb
          - target/heads.ipynb
          - section: Workings
            contents:
              - target/batches.ipynb
              - target/loaders.ipynb
              - target/units.ipynb
              - target/preparation.ipynb
              - target/network.ipynb
              - target/probes.ipynb
              - target/starts.ipynb
              - target/constants.ipynb
              - target/holdout.ipynb
      - section: 6. Methods
        contents:
          - methods/index.ipynb
          - methods/metric.ipynb
          - methods/dynamics.ipynb
          - methods/warm_up.ipynb
          - methods/underdamped.ipynb
          - methods/microcanonical.ipynb
          - methods/langevin.ipynb
          - methods/hmc.ipynb
          - methods/map.ipynb
          - methods/descent.ipynb
          - methods/ensemble.ipynb
          - methods/laplace.ipynb
          - methods/swag.ipynb
          - methods/dropout.ipynb
      - section: 7. Posteriors
        contents:
          - posterior/index.ipynb
          - posterior/fitting.ipynb
          - posterior/collection.ipynb
          - posterior/classes.ipynb
          - posterior/predictions.ipynb
          - posterior/diagnosis.ipynb
          - posterior/skill.ipynb
          - posterior/usability.ipynb
          - posterior/tempering.ipynb
          - posterior/comparison.ipynb
          - posterior/conformal.ipynb
          - posterior/arviz.ipynb
          - estimators/index.ipynb
          - estimators/columns.ipynb
          - estimators/ties.ipynb
          - estimators/sharpness.ipynb
          - section: Workings
            contents:
              - posterior/storage.ipynb
              - posterior/samples.ipynb
              - posterior/resuming.ipynb
              - posterior/records.ipynb
              - posterior/identity.ipynb
              - posterior/tangent.ipynb
              - posterior/outputs.ipynb
              - posterior/evidence.ipynb
              - posterior/scores.ipynb
              - estimators/base.ipynb
      - section: 8. Many chains
        contents:
          - chains/index.ipynb
          - chains/target.ipynb
          - chains/sgmcmc.ipynb
          - chains/hamiltonian.ipynb
          - chains/descent.ipynb
          - chains/ensembles.ipynb
          - chains/swag.ipynb
          - chains/laplace.ipynb
          - section: Workings
            contents:
              - chains/engine.ipynb
              - chains/streams.ipynb
              - chains/packs.ipynb
              - chains/product.ipynb
              - chains/backprop.ipynb
      - section: 9. The EKSGLD study
        contents:
          - studies/eksgld/index.ipynb
          - {text: Replication report, href: papers/eksgld/index.md}
          - studies/eksgld/printed.ipynb
          - studies/eksgld/released.ipynb
          - studies/eksgld/released_kronecker.ipynb
          - studies/eksgld/released_metrics.ipynb
          - studies/eksgld/recipes.ipynb
          - studies/eksgld/config.ipynb
          - studies/eksgld/tuning.ipynb
          - studies/verdicts.ipynb
          - studies/eksgld/claims.ipynb
          - section: Workings
            contents:
              - studies/eksgld/sources.ipynb
              - studies/eksgld/data.ipynb
              - studies/eksgld/batches.ipynb
              - studies/eksgld/models.ipynb
              - studies/eksgld/replica.ipynb
              - studies/eksgld/trajectories.ipynb
              - studies/eksgld/evaluation.ipynb
              - studies/eksgld/training.ipynb
              - studies/eksgld/runner.ipynb
              - studies/eksgld/sweeps.ipynb
              - studies/eksgld/costs.ipynb
              - studies/eksgld/arms.ipynb
              - studies/eksgld/evidence.ipynb
              - studies/eksgld/tables.ipynb
              - studies/eksgld/figures.ipynb
              - studies/eksgld/report.ipynb
      - section: 10. The benchmark
        contents:
          - studies/bnn/index.ipynb
          - {text: Replication report, href: papers/bnn/index.md}
          - studies/bnn/problems.ipynb
          - studies/bnn/config.ipynb
          - studies/bnn/draws.ipynb
          - studies/bnn/inference.ipynb
          - studies/bnn/scores.ipynb
          - studies/bnn/comparison.ipynb
          - studies/bnn/diffusion.ipynb
          - studies/bnn/pathologies.ipynb
          - studies/bnn/claims.ipynb
          - section: Workings
            contents:
              - studies/bnn/blocks.ipynb
              - studies/bnn/runner.ipynb
              - studies/bnn/sweeps.ipynb
              - studies/bnn/speed.ipynb
              - studies/bnn/cells.ipynb
              - studies/bnn/evidence.ipynb
              - studies/bnn/coverage_claims.ipynb
              - studies/bnn/discrepancy_claims.ipynb
              - studies/bnn/tables.ipynb
              - studies/bnn/curves.ipynb
              - studies/bnn/figures.ipynb
              - studies/bnn/maps.ipynb
              - studies/bnn/report.ipynb
      - section: 11. Real tables
        contents:
          - studies/uci/index.ipynb
          - {text: Report, href: papers/uci/index.md}
          - studies/uci/protocols.ipynb
          - studies/uci/peers.ipynb
          - studies/uci/scoring.ipynb
          - studies/uci/nuts.ipynb
          - studies/uci/gradient.ipynb
          - studies/usability.ipynb
          - {text: Report on the verdict, href: papers/verdict/index.md}
          - section: Workings
            contents:
              - studies/uci/data.ipynb
              - studies/uci/runner.ipynb
              - studies/uci/speed.ipynb
              - studies/uci/tables.ipynb
              - studies/uci/report.ipynb
      - section: 12. Beyond the two documents
        contents:
          - studies/beyond/index.ipynb
          - {text: Report, href: papers/beyond/index.md}
          - studies/beyond/contests.ipynb
          - studies/beyond/cycles.ipynb
          - studies/beyond/coverage.ipynb
          - section: Workings
            contents:
              - studies/beyond/tasks.ipynb
              - studies/beyond/rivals.ipynb
              - studies/beyond/runner.ipynb
              - studies/beyond/report.ipynb
      - section: Run notebooks
        contents:
          - run_digits.ipynb
          - run_cifar.ipynb
          - run_mnist.ipynb
          - run_regression.ipynb
          - run_ksd.ipynb
          - run_all.ipynb
          - run_uci.ipynb
          - run_verdict.ipynb
          - run_beyond.ipynb
          - run_libraries.ipynb
          - run_tuning.ipynb
          - run_speed.ipynb
          - {text: Report on the EKSGLD study, href: report_eksgld.ipynb}
          - {text: Report on the benchmark, href: report_bnn.ipynb}
      - section: Reference
        contents:
          - reference.md
          - cli.ipynb
          - runs/settings.ipynb
          - CONTRIBUTING.md
          - section: Compiled MLPs
            contents:
              - compiled/index.ipynb
              - compiled/plain.ipynb
              - compiled/functions.ipynb
              - compiled/tiles.ipynb
              - compiled/misfits.ipynb
              - compiled/mlp.ipynb
              - compiled/gliding.ipynb
              - compiled/target.ipynb
          - section: Workings
            contents:
              - checks.ipynb
              - files.ipynb
              - runs/store.ipynb
              - runs/machine.ipynb
              - runs/progress.ipynb
              - runs/executors.ipynb
              - runs/workers.ipynb
              - runs/runner.ipynb
              - runs/parcels.ipynb
              - runs/notebooks.ipynb
              - studies/presets.ipynb
              - studies/loans.ipynb
              - studies/archives.ipynb
              - studies/pages.ipynb
              - studies/readmes.ipynb
