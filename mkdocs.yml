site_name: graphport
site_description: Converts trained vision models, and checks the result against the original.
site_dir: dist/site
# So that the pages also work when they are opened as files.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false # the fonts would come from another server
  features: [content.code.copy, navigation.footer, search.highlight]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: { permalink: true }
nav:
  - index.md
  - Tutorial:
      - tutorial/install.md
      - tutorial/first-model.md
  - How-to guides:
      - how-to/ultralytics.md
      - how-to/transformers.md
      - how-to/openmmlab.md
      - how-to/scrfd.md
      - how-to/yolo-world.md
      - how-to/pytorch.md
      - how-to/onnx.md
      - how-to/mmdeploy.md
      - how-to/runtimes.md
      - how-to/tensorrt.md
      - how-to/native.md
      - how-to/phones.md
      - how-to/apple.md
      - how-to/npus.md
      - how-to/browser.md
      - how-to/vacc.md
      - how-to/quantize.md
      - how-to/faster.md
      - how-to/compare.md
      - how-to/your-program.md
      - how-to/client.md
      - how-to/many-jobs.md
      - how-to/troubleshooting.md
  - Explanation:
      - explanation/verification.md
      - explanation/accuracy.md
      - explanation/security.md
  - Reference:
      - reference/commands.md
      - reference/cli.md
      - reference/bundle.md
      - reference/tasks.md
      - reference/inputs.md
      - reference/support.md
      - reference/backends.md
      - reference/benchmarks.md
      - reference/hooks.md
      - glossary.md
  - Extending graphport:
      - extend/backend.md
      - extend/plugins.md
      - extend/new-task.md
      - extend/architecture.md
