site_name: scalegp
site_description: Gaussian processes that scale
theme: readthedocs
nav:
  - index.md
  - tables.md
  - backends.md
  - kernels.md
  - uncertainty.md
  - likelihoods.md
  - spatial.md
  - optimisation.md
  - features.md
  - scaling.md
  - command-line.md
  - migrating.md
  - troubleshooting.md
  - file-format.md
  - benchmarks.md
  - architecture.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            show_root_heading: true
            heading_level: 3
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
