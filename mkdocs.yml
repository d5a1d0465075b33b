site_name: numpyro_coarea
site_description: Condition NumPyro models on exact equations, with the co-area factor.
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Conditioning on an equation: conditioning.md
  - Handlers around a constraint: handlers.md
  - What CoCoS chooses: choosing.md
  - Jumps through an atlas: atlas.md
  - Troubleshooting: troubleshooting.md
  - Branches and the evidence: branches.md
  - Inequalities and bounds: bounds.md
  - Long time series: series.md
  - Your own solver: solvers.md
  - Large problems: scale.md
  - Forward models: pde.md
  - Inverse problems: inverse-problems.md
  - Comparing methods: baselines.md
  - Flows: flows.md
  - One-step posteriors: one-step.md
  - API: api.md
  - Accuracy: accuracy.md
  - Speed: speed.md
  - The co-area paper: reproduction.md
  - Architecture: architecture.md
