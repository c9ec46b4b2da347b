site_name: raddt-layer
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Networks: [layer.md, experts.md]
  - Policies: [rl.md, small_policies.md]
  - Controllers: [mpc.md, mpc_nonlinear.md, mpc_safety.md]
  - Tables: [tables.md, large.md]
  - Finished trees: [export.md, frozen.md]
  - Reference: [api.md, formats.md, method.md, benchmarks.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_", "!^(make_actor|make_q_net|q_net|q_net_target|set_training_mode)$"]
            docstring_options: { warnings: false }
