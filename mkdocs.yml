site_name: jaxbound
strict: true

nav:
  - index.md
  - Divergences:
      - divergences.md
      - two-samples.md
  - Epistemic error:
      - epistemic.md
      - guarantees.md
      - paper.md
  - target-risk.md
  - training.md
  - Sweeps:
      - sweeps.md
      - experiments.md
  - Performance:
      - benchmarks.md
      - speed.md
  - api.md
  - architecture.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warnings: false
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
