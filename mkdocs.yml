site_name: scalegp
site_description: Gaussian processes that scale
theme: readthedocs
nav:
  - Start: index.md
  - Maps: [spatial.md]
  - Tables: [tables.md, likelihoods.md, outputs.md]
  - Series: [series.md]
  - Simulators: [simulators.md]
  - Campaigns: [optimisation.md]
  - Scale: [scaling.md, backends.md, features.md]
  - Trusting and explaining: [uncertainty.md, explaining.md]
  - Deployment: [deployment.md, command-line.md]
  - The model: [search.md, kernels.md, extending.md]
  - Reference: [migrating.md, benchmarks.md, file-format.md, architecture.md, api.md]
exclude_docs: "*.py"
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
