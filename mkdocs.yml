site_name: numpyro_coarea
site_description: Condition NumPyro models on exact equations, with the co-area factor.
theme:
  variant: classic
  font: false # the site loads nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
extra_css: [style.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - l2m4m:LaTeX2MathMLExtension # typesets $...$ as MathML, when the site is built
  - admonition
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
nav:
  - Tutorial:
      - Home: index.md
      - Install: install.md
      - From a mesh to the next well: meshes.md
      - A small model: tutorial.md
      - Gallery: gallery.md
  - How to:
      - State a model:
          - Noisy and missing readings: readings.md
          - Inequalities and bounds: bounds.md
          - Long time series: series.md
          - Meshes, diffusion and Matérn fields: elements.md
          - Your own solver: solvers.md
          - Ready PDE solvers: pde.md
          - Ready inverse problems: inverse-problems.md
          - Handlers around a constraint: handlers.md
      - Fit it:
          - Choose the sampler: choosing.md
          - Fields: fields.md
          - Separate branches: branches.md
          - Large problems: scale.md
          - Troubleshooting: troubleshooting.md
      - After the fit:
          - Save a run: saving.md
          - Fit again: refit.md
          - The next reading: worth.md
          - Compare models: comparing.md
          - Measure a shortcut's error: baselines.md
          - Many data sets, by a flow: flows.md
          - Fields in one step: one-step.md
  - Mathematics:
      - Conditioning on an equation: conditioning.md
      - Moving on the surface: moves.md
      - Jumps through an atlas: atlas.md
      - Bibliography: bibliography.md
  - Reference:
      - API:
          - Models and samplers: reference/index.md
          - diagnostics: reference/diagnostics.md
          - flows: reference/flows.md
          - external: reference/external.md
          - pde: reference/pde.md
          - problems: reference/problems.md
          - baselines: reference/baselines.md
          - manifold: reference/manifold.md
      - Glossary: glossary.md
      - Measurements:
          - Accuracy: accuracy.md
          - Speed: speed.md
          - The co-area paper: reproduction.md
          - Public data: data.md
      - Architecture: architecture.md
