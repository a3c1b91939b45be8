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
  - Tutorial: tutorial.md
  - How to:
      - Install: install.md
      - Bring your own data: own-data.md
      - Train without a config: auto.md
      - Train from a config: training.md
      - Use a model at a new hospital: new-hospital.md
      - Compare methods in a study: studies.md
      - Train with nnU-Net: nnunet.md
      - Extend an OpenMMLab project: openmmlab.md
      - Write a method: own-method.md
      - Reproduce the papers: reproducing.md
      - Upgrade: CHANGELOG.md
      - Contribute: CONTRIBUTING.md
  - Explanation:
      - Choosing a method: choosing.md
      - DFQ and ETTA-SE: methods.md
      - The rival methods: rivals.md
      - How auto plans: planning.md
      - Results: results.md
      - How the defaults were chosen: defaults.md
      - Speed: speed.md
      - Architecture: architecture.md
  - Reference:
      - Data sets: data.md
      - Image formats: formats.md
      - Configs: configs/README.md
      - Training runs: runs.md
      - Method settings: method-settings.md
      - Predictions: predict.md
      - Scoring: scoring.md
      - nnU-Net trainers: nnunet-reference.md
      - OpenMMLab parts: openmmlab-reference.md
      - The method contract: contract.md
      - Python API:
          - Data, prediction and studies: api/workflow.md
          - Methods: api/methods.md
          - Contract and mathematics: api/core.md
          - Heads and host parts: api/hosts.md
