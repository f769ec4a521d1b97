site_name: Memory-saving and second-order PyTorch optimizers
site_dir: out/manual
theme: readthedocs
extra_css: [tables.css]
nav:
  - Which package: index.md
  - frameworks.md
  - micro-adam:
      - eight-bit.md
      - micro-adam.md
      - galore.md
  - Second order:
      - mfac.md
      - kfac.md
      - lkf.md
  - Communication:
      - compression.md
  - Reference:
      - contract.md
      - benchmarks.md
      - cuda-tools.md
      - development.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            show_signature_annotations: true
            separate_signature: true
            docstring_options: { warnings: false }
