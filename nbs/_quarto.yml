project:
  type: website
  output-dir: _docs
  render: ["**/*.ipynb", "**/*.md", "!notebooks/"]  # those are the copies for Colab
  resources: [katex/, notebooks/, ngld_nb.tar.gz]

format:
  html:
    # Quarto's other themes fetch their fonts from another host.
    theme: {light: default, dark: [default, dark.scss]}
    respect-user-color-scheme: true
    css: styles.css
    include-after-body: scripts.html
    toc: true
    toc-location: right-body  # styles.css shows the one that fits the screen
    lightbox: true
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
          - tutorials/regression.ipynb
          - tutorials/trained.ipynb
          - tutorials/classifier.ipynb
          - tutorials/comparing.ipynb
          - tutorials/graph.ipynb
      - section: The course
        contents:
          - course/notation.ipynb
          - section: 1. Why a posterior
            contents:
              - course/posterior.ipynb
              - course/priors.ipynb
          - section: 2. Langevin dynamics
            contents:
              - course/noise.ipynb
              - langevin/rules.ipynb
              - langevin/sde.ipynb
              - langevin/schedules.ipynb
          - section: 3. Preconditioners
            contents:
              - preconditioners/rmsprop.ipynb
              - preconditioners/kfac.ipynb
              - preconditioners/ekfac.ipynb
          - section: 4. Samplers
            contents:
              - optim/diagonal.ipynb
              - optim/momentum.ipynb
              - optim/kronecker.ipynb
              - optim/cyclical.ipynb
              - optim/exactness.ipynb
          - section: 5. Judging the result
            contents:
              - metrics/convergence.ipynb
              - metrics/calibration.ipynb
              - metrics/intervals.ipynb
              - metrics/ood.ipynb
              - posterior/conformal.ipynb
          - section: 6. In practice
            contents:
              - course/cold.ipynb
              - methods/hmc.ipynb
              - methods/ensemble.ipynb
              - methods/laplace.ipynb
              - course/alternatives.ipynb
      - section: Results
        contents:
          - section: The EKSGLD study
            contents:
              - {text: What we found, href: papers/eksgld/index.md}
              - {text: Tables and figures, href: report_eksgld.ipynb}
              - {text: Claims and verdicts, href: studies/eksgld/claims.ipynb}
              - studies/eksgld/index.ipynb
              - guides/variants.ipynb
              - studies/eksgld/printed.ipynb
              - studies/eksgld/released.ipynb
              - studies/eksgld/released_kronecker.ipynb
              - studies/eksgld/released_metrics.ipynb
              - studies/eksgld/recipes.ipynb
              - studies/eksgld/config.ipynb
              - studies/eksgld/tuning.ipynb
          - section: The benchmark
            contents:
              - {text: What we found, href: papers/bnn/index.md}
              - {text: Tables and figures, href: report_bnn.ipynb}
              - {text: Claims and verdicts, href: studies/bnn/claims.ipynb}
              - studies/bnn/index.ipynb
              - studies/bnn/problems.ipynb
              - studies/bnn/config.ipynb
              - studies/bnn/draws.ipynb
              - studies/bnn/inference.ipynb
              - studies/bnn/scores.ipynb
              - studies/bnn/comparison.ipynb
              - studies/bnn/diffusion.ipynb
              - studies/bnn/pathologies.ipynb
          - section: Real tables
            contents:
              - {text: What we found, href: papers/uci/index.md}
              - {text: Every score, href: papers/uci/scores.md}
              - {text: "How good is the diagnosis?", href: papers/verdict/index.md}
              - studies/uci/index.ipynb
              - studies/uci/protocols.ipynb
              - studies/uci/peers.ipynb
              - studies/uci/scoring.ipynb
              - studies/uci/nuts.ipynb
              - studies/uci/gradient.ipynb
              - studies/usability.ipynb
          - section: Real networks
            contents:
              - {text: What we found, href: papers/beyond/index.md}
              - papers/beyond/questions.md
              - papers/beyond/trials.md
              - studies/beyond/index.ipynb
              - studies/beyond/contests.ipynb
              - studies/beyond/cycles.ipynb
              - studies/beyond/coverage.ipynb
          - guides/speed.ipynb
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
      - section: Guides
        contents:
          - guides/choosing.ipynb
          - guides/using.ipynb
          - guides/questions.ipynb
          - guides/scale.ipynb
          - guides/results.ipynb
          - CONTRIBUTING.md
      - section: Reference
        contents:
          - reference/index.ipynb
          - reference/fit.ipynb
          - reference/estimators.ipynb
          - reference/optim.ipynb
          - reference/metrics.ipynb
          - reference/plots.ipynb
          - reference/chains.ipynb
          - reference/eksgld.ipynb
          - reference/bnn.ipynb
          - cli.ipynb
          - runs/settings.ipynb
      - section: Workings
        contents:
          - section: Samplers
            contents:
              - optim/index.ipynb
              - optim/sampler.ipynb
              - optim/seeded.ipynb
              - optim/blocks.ipynb
              - optim/factors.ipynb
              - optim/clipping.ipynb
              - optim/asgld.ipynb
              - optim/replicas.ipynb
              - preconditioners/layers.ipynb
              - preconditioners/recorder.ipynb
          - section: Metrics
            contents:
              - metrics/index.ipynb
              - metrics/classification.ipynb
              - metrics/selective.ipynb
              - metrics/discrepancy.ipynb
              - metrics/stein.ipynb
              - metrics/inputs.ipynb
              - plots.ipynb
          - section: Targets
            contents:
              - target/index.ipynb
              - auto: target/likelihoods  # the whole folder, so that a new one needs no line here
              - target/gaps.ipynb
              - target/masks.ipynb
              - target/priors.ipynb
              - target/added.ipynb
              - target/data.ipynb
              - target/energy.ipynb
              - target/curvature.ipynb
              - target/heads.ipynb
              - target/batches.ipynb
              - target/loaders.ipynb
              - target/units.ipynb
              - target/preparation.ipynb
              - target/rescaling.ipynb
              - target/structure.ipynb
              - target/trials.ipynb
              - target/own_units.ipynb
              - target/padding.ipynb
              - target/own_scales.ipynb
              - target/formulas.ipynb
              - target/valleys.ipynb
              - target/strays.ipynb
              - target/overlap.ipynb
              - target/network.ipynb
              - target/probes.ipynb
              - target/vetting.ipynb
              - target/starts.ipynb
              - target/scales.ipynb
              - target/far_targets.ipynb
              - target/constants.ipynb
              - target/baseline.ipynb
              - target/stand_in.ipynb
              - target/sparse_columns.ipynb
              - target/holdout.ipynb
              - target/shortcuts.ipynb
              - target/traces.ipynb
              - target/joining.ipynb
              - target/layout.ipynb
          - section: Methods
            contents:
              - methods/index.ipynb
              - methods/metric.ipynb
              - methods/joint.ipynb
              - methods/dynamics.ipynb
              - methods/warm_up.ipynb
              - methods/wide_start.ipynb
              - methods/rewriting.ipynb
              - methods/centring.ipynb
              - methods/shaped_prior.ipynb
              - methods/underdamped.ipynb
              - methods/many_batches.ipynb
              - methods/rare_inputs.ipynb
              - methods/microcanonical.ipynb
              - methods/langevin.ipynb
              - methods/map.ipynb
              - methods/cooling.ipynb
              - methods/descent.ipynb
              - methods/swag.ipynb
              - methods/dropout.ipynb
          - section: Posteriors
            contents:
              - posterior/index.ipynb
              - posterior/fitting.ipynb
              - posterior/arguments.ipynb
              - posterior/budget.ipynb
              - posterior/head_start.ipynb
              - posterior/readings.ipynb
              - posterior/planning.ipynb
              - posterior/drawing.ipynb
              - posterior/collection.ipynb
              - posterior/collecting.ipynb
              - posterior/classes.ipynb
              - posterior/predictions.ipynb
              - posterior/diagnosis.ipynb
              - posterior/skill.ipynb
              - posterior/usability.ipynb
              - posterior/sharpness.ipynb
              - posterior/calibrating.ipynb
              - posterior/tempering.ipynb
              - posterior/comparison.ipynb
              - posterior/arviz.ipynb
              - posterior/storage.ipynb
              - posterior/samples.ipynb
              - posterior/opening.ipynb
              - posterior/resuming.ipynb
              - posterior/records.ipynb
              - posterior/identity.ipynb
              - posterior/tangent.ipynb
              - posterior/predictor.ipynb
              - posterior/turns.ipynb
              - posterior/outputs.ipynb
              - posterior/together.ipynb
              - posterior/gradients.ipynb
              - posterior/thinning.ipynb
              - posterior/weights.ipynb
              - posterior/sizes.ipynb
              - posterior/evidence.ipynb
              - posterior/tally.ipynb
              - posterior/confidence.ipynb
              - posterior/ranks.ipynb
              - posterior/dispersion.ipynb
              - posterior/wild_means.ipynb
              - posterior/idle_targets.ipynb
              - posterior/scores.ipynb
          - section: Estimators
            contents:
              - estimators/index.ipynb
              - estimators/columns.ipynb
              - estimators/ties.ipynb
              - estimators/skew.ipynb
              - estimators/dates.ipynb
              - estimators/base.ipynb
          - section: Many chains
            contents:
              - chains/index.ipynb
              - chains/target.ipynb
              - chains/sgmcmc.ipynb
              - chains/hamiltonian.ipynb
              - chains/descent.ipynb
              - chains/ensembles.ipynb
              - chains/swag.ipynb
              - chains/laplace.ipynb
              - chains/engine.ipynb
              - chains/streams.ipynb
              - chains/packs.ipynb
              - chains/product.ipynb
              - chains/backprop.ipynb
          - section: Compiled networks
            contents:
              - compiled/index.ipynb
              - compiled/plain.ipynb
              - compiled/functions.ipynb
              - compiled/tiles.ipynb
              - compiled/misfits.ipynb
              - compiled/mlp.ipynb
              - compiled/gliding.ipynb
              - compiled/target.ipynb
              - compiled/convnets.ipynb
              - compiled/windows.ipynb
              - compiled/pooling.ipynb
              - compiled/deferring.ipynb
              - compiled/tapes.ipynb
              - compiled/replaying.ipynb
          - section: The EKSGLD study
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
          - section: The benchmark
            contents:
              - studies/bnn/blocks.ipynb
              - studies/bnn/members.ipynb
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
          - section: Our studies
            contents:
              - studies/uci/data.ipynb
              - studies/uci/runner.ipynb
              - studies/uci/speed.ipynb
              - studies/uci/tables.ipynb
              - studies/uci/report.ipynb
              - studies/beyond/tasks.ipynb
              - studies/beyond/rivals.ipynb
              - studies/beyond/runner.ipynb
              - studies/beyond/report.ipynb
          - section: Runs and files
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
              - runs/page.ipynb
              - studies/verdicts.ipynb
              - studies/presets.ipynb
              - studies/loans.ipynb
              - studies/archives.ipynb
              - studies/pages.ipynb
              - studies/readmes.ipynb
