site_name: markov-melding
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Start: index.md
  - Guides:
      - combining.md
      - splitting.md
      - choosing-a-pooling.md
      - case-studies.md
  - Manual:
      - sources.md
      - reading-draws.md
      - running.md
      - command-line.md
      - diagnostics.md
      - assessing.md
      - plates.md
      - joint.md
      - simulators.md
      - renewal.md
      - branching.md
  - Reference:
      - method.md
      - limits.md
      - accuracy.md
      - calibration.md
      - performance.md
      - api.md
      - architecture.md
extra_css: [tables.css]
