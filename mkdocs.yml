site_name: posterity
site_description: Bayesian decisions in Markov decision processes
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - index.md
  - Models: [models.md, solving.md, continuous.md, games.md]
  - Learning: [agents.md, choosing.md, baselines.md, own-agent.md, comparing.md, statistics.md, leaderboard.md, large-experiments.md, own-model.md, diagnostics.md]
  - Data: [files.md, logs.md, covariates.md, report.md, effects.md, studies.md, trials.md, service.md]
  - Reference: [api.md, reproductions.md, paper-map.md, speed.md, architecture.md]
