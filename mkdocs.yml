site_name: dlc-matrix
strict: true
# Links point at files, so the site also works when it is opened from the disk.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

# In strict mode, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/first-matrix.md
      - tutorial/find-the-release.md
  - How-to guides:
      - how-to/add-to-a-library.md
      - how-to/github-actions.md
      - how-to/gpu-runner.md
      - how-to/kubernetes.md
      - how-to/slurm.md
      - how-to/without-docker.md
      - how-to/test-a-dlc.md
      - how-to/mirrors.md
      - how-to/share-images.md
      - how-to/run-fewer-cells.md
      - how-to/split-a-run.md
      - how-to/coverage.md
      - how-to/reproduce.md
      - how-to/bisect.md
      - how-to/find-a-name.md
      - how-to/find-supported-versions.md
      - how-to/gate-on-metrics.md
      - how-to/find-a-numerical-change.md
      - how-to/write-a-rule.md
  - Reference:
      - reference/matrix.md
      - reference/commands.md
      - reference/init.md
      - reference/projects.md
      - reference/dlc.md
      - reference/runtimes.md
      - reference/engines.md
      - reference/kubernetes.md
      - reference/slurm.md
      - reference/substitutes.md
      - reference/cells.md
      - reference/plugin.md
      - reference/api.md
      - reference/pytest.md
      - reference/metrics.md
      - reference/results.md
      - reference/history.md
      - reference/faults.md
      - reference/diagnosis.md
      - reference/symbols.md
      - reference/files.md
      - reference/glossary.md
  - Explanation:
      - explanation/design.md
      - explanation/locking.md
      - explanation/images.md
      - explanation/gpus.md
      - explanation/verdicts.md
      - explanation/failures.md
      - explanation/performance.md
      - explanation/compatibility.md
  - Contributing:
      - contributing/architecture.md
      - contributing/testing.md
      - contributing/suite.md
      - contributing/gpu-check.md
