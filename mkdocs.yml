site_name: dfq-mm
site_description: Domain generalisation for medical images, in mmsegmentation, mmpretrain and nnU-Net

# Plain file names, and no web font: the site opens from a folder, with no network.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

hooks: [tools/manual_hooks.py]
watch: [dfq_mm, nnunet_plugin, configs/README.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Sources are parsed, never imported.
            allow_inspection: false
            # One entry may describe several arguments, as in "inner_lr, inner_clip: ...".
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

extra_css: [tables.css]

nav:
  - Home: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - Train and use a model:
      - Your data: data.md
      - Training with auto: auto.md
      - Several labels a case: findings.md
      - Training runs: runs.md
      - At a new hospital: predict.md
      - Reviewing predictions: review.md
      - Handing a model over: export.md
      - From Python: python.md
      - nnU-Net: nnunet.md
      - OpenMMLab: openmmlab.md
  - Compare methods:
      - Choosing a method: choosing.md
      - The methods: methods.md
      - Results: results.md
      - Studies and reports: studies.md
      - Writing a method: own-method.md
      - Reproducing the papers: reproducing.md
  - Reference:
      - Image formats: formats.md
      - Scoring: scoring.md
      - Configs: configs/README.md
      - Speed and devices: speed.md
      - Python API: api/workflow.md
      - Methods and parts API: api/parts.md
  - The project:
      - Changelog: CHANGELOG.md
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md
