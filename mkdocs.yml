site_name: lightning_compile_metrics
theme: readthedocs
hooks: [.ci/docs_site.py]
watch: [README.md, lightning_compile_metrics]

nav:
  - Home: README.md
  - docs/quickstart.md
  - docs/how-it-works.md
  - docs/compile.md
  - docs/verification.md
  - docs/optimizer.md
  - docs/logging.md
  - docs/epoch-values.md
  - docs/artifacts.md
  - docs/monitors.md
  - docs/resuming.md
  - docs/groups.md
  - docs/distributed.md
  - docs/configuration.md
  - docs/troubleshooting.md
  - docs/compatibility.md
  - docs/performance.md
  - docs/reference.md
  - docs/architecture.md
  - CONTRIBUTING.md
  - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [tables, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [.ci/docs_site.py:FenceExamples]
            filters: public
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
