site_name: posterity
site_description: Bayesian decisions in Markov decision processes
use_directory_urls: false # so that links work without a server
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.sections, navigation.tabs]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
hooks: [docs/mathml.py]
exclude_docs: |
  *.py
  __pycache__
plugins:
  - search:
      separator: '[\s\-,:=\[\](){}"`/]+|\.(?!\d)' # so that `fit` finds `po.fit(log)`
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/doctests.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            line_length: 80
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list # a table would call grouped parameters "required"
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - Start: [index.md, tutorials/agent.md, tutorials/trial.md, tutorials/model.md, alternatives.md, installing.md]
  - How to:
      - Models: [models.md, solving.md, own-model.md, continuous.md, games.md]
      - Agents: [comparing.md, statistics.md, large-experiments.md, agents.md, choosing.md, baselines.md, own-agent.md, diagnostics.md]
      - Logs: [files.md, logs.md, covariates.md, report.md, effects.md]
      - Studies: [studies.md, trials.md, service.md]
  - Gallery:
      - gallery/index.md
      - Agents: [gallery/regret.md, gallery/scaling.md, gallery/prior.md, gallery/game.md]
      - Models: [gallery/blackjack.md, gallery/inventory.md, gallery/wear.md]
      - Trials: [gallery/tailoring.md, gallery/fading.md, gallery/power.md]
  - Reference: [api.md, methods.md, glossary.md, paper-map.md, architecture.md]
  - Measurements: [calibration.md, speed.md, leaderboard.md, reproductions.md]
